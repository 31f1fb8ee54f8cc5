# μP for Adam: tune `peak` on a narrow model, and keep it for a wide one. Try `width=1024`.
width: 64
base_width: 64  # the one that `peak` was tuned at
peak: 3e-2

optimizer:
  adamw: {lr: "${peak}", weight_decay: 0}

param_groups:
  rules:
    wide_inputs:  # the matrices whose number of inputs grows with the width
      kind: [hidden_matrix, head]
      ndim: 2
      exclude: "input.*"
      lr_mult: "${base_width / width}"

scheduler: linear_decay
max_duration: 5ep

# For `optim-hparams train`: a small stand-in model on digits, which does its own part of μP.
task: optim_hparams.trainer.digits:mup_mlp
task_args: {width: "${width}"}

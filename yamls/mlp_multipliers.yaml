# An MLP with its own lr for the first layer, the last layer and the biases, and a clip that tightens.
optimizer:
  sgd:
    lr: 0.1
    momentum: 0.9
    weight_decay: 1e-4

param_groups:
  first_layer_lr_mult: 2
  last_layer_lr_mult: 0.5
  bias_lr_mult: 0.25
  apply_lr_mult_to_wd: false  # every layer shrinks alike, whatever its multiplier

clip:
  type: per_param
  threshold: 1.0
  scheduler:
    multistep: {milestones: [10ep, 15ep], gamma: 0.5}

scheduler: linear_decay
max_duration: 20ep

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:mlp

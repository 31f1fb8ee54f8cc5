# Fine-tuning a vision transformer: the earlier the layer, the less it moves.
optimizer:
  adamw:
    lr: 3e-3  # the head's
    weight_decay: 0.05

param_groups:
  no_decay: all  # with `marked`, the model's no_weight_decay(): its class token and positions
  layer_decay:
    rate: 0.75   # the list of blocks is found by itself; `layers: blocks` would name it

clip: 1.0

scheduler:
  cosine_decay: {t_warmup: 10%, alpha_f: 0.01}
max_duration: 20ep

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:transformer

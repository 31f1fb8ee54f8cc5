# Self-supervised pre-training of a vision transformer, with the schedules of DINO (Caron et al., 2021).
optimizer:
  adamw:
    lr: 3e-3
    weight_decay: 0.04
    ema_decay: 0.996  # the teacher is this average of the weights: run it inside `with optimizer.averaged():`

param_groups:
  no_decay: [bias, norm]
  rules:
    last_layer: {kind: head, lr_mult: 1}  # it changes nothing, and only names these parameters for the last schedule

clip: {type: per_param, threshold: 3.0}

scheduler:
  - cosine_decay: {t_warmup: 10%, alpha_f: 0.002}
  - piecewise: {field: weight_decay, at: [0, 100%], values: [0.04, 0.4], shape: cosine}  # exempt groups stay at 0
  - piecewise: {field: ema_decay, at: [0, 100%], values: [0.996, 1.0], shape: cosine}
  - piecewise: {only: [last_layer], at: [0, 1ep], factors: [0, 1], shape: step}  # held still for the first epoch
max_duration: 20ep

# For `optim-hparams train`: a small supervised stand-in on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:transformer

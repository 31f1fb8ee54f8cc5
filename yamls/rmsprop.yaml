# RMSprop as torch has it.
# optim-hparams train -f yamls/rmsprop.yaml
optimizer:
  rmsprop:
    lr: 1e-3
    alpha: 0.99         # decay rate of the square average
    eps: 1e-8
    momentum: 0.5
    weight_decay: 1e-4  # an L2 penalty
    centered: false

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

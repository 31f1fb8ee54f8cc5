# SGD with Nesterov momentum.
# optim-hparams train -f yamls/sgd.yaml
optimizer:
  sgd:
    lr: 0.05
    momentum: 0.9
    weight_decay: 5e-4  # an L2 penalty
    dampening: 0        # must be 0 with nesterov
    nesterov: true

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

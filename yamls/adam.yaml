# Adam, with an L2 penalty.
# optim-hparams train -f yamls/adam.yaml
optimizer:
  adam:
    lr: 2e-3
    betas: [0.9, 0.999]  # decay rates of the two moments
    eps: 1e-8
    weight_decay: 1e-4   # added to the gradient, so Adam rescales it too
    amsgrad: false

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

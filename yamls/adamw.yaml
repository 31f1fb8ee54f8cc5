# AdamW as torch has it.
# optim-hparams train -f yamls/adamw.yaml
optimizer:
  adamw:
    lr: 2e-3
    betas: [0.9, 0.999]  # decay rates of the two moments
    eps: 1e-8
    weight_decay: 0.05   # each step multiplies the weights by 1 - lr * weight_decay
    amsgrad: false

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

# AdamW as Composer has it: changing lr does not change the decay.
# optim-hparams train -f yamls/decoupled_adamw.yaml
optimizer:
  decoupled_adamw:
    lr: 1e-3
    betas: [0.9, 0.95]  # decay rates of the two moments
    eps: 1e-8
    weight_decay: 1e-5  # the shrink per step at the base lr, so far smaller than adamw's
    amsgrad: false

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

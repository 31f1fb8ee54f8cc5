# SGD as Composer has it: changing lr does not change the decay.
# optim-hparams train -f yamls/decoupled_sgdw.yaml
optimizer:
  decoupled_sgdw:
    lr: 0.05            # required: there is no default
    momentum: 0.9
    weight_decay: 1e-4  # the shrink per step at the base lr
    dampening: 0
    nesterov: false

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

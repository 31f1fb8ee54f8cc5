# Lion as llm-foundry has it: changing lr does not change the decay.
# optim-hparams train -f yamls/decoupled_lionw.yaml
optimizer:
  decoupled_lionw:
    lr: 5e-4
    betas: [0.9, 0.99]
    weight_decay: 1e-4  # the shrink per step at the base lr

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

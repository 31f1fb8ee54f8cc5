# Lion: every element moves by lr, so lr is a fraction of AdamW's and the decay a multiple.
# optim-hparams train -f yamls/lion.yaml
optimizer:
  lion:
    lr: 5e-4
    betas: [0.9, 0.99]
    weight_decay: 0.2  # each step multiplies the weights by 1 - lr * weight_decay

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

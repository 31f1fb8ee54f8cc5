# Rectified Adam, which warms itself up.
# optim-hparams train -f yamls/radam.yaml
optimizer:
  radam:
    lr: 1e-2
    betas: [0.9, 0.999]
    eps: 1e-8
    weight_decay: 0.01
    decoupled_weight_decay: true  # false makes weight_decay an L2 penalty, as in torch

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

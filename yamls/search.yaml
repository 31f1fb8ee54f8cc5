# For `optim-hparams tune`: which of four optimizers learns the digits best, and with what lr and decay?
optimizer: adamw

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 10ep

search:
  optimizers: [adamw, lion, muon, sgd]
  space:
    lr: auto
    weight_decay: auto
  trials: 12  # for each optimizer
  seeds: 3    # fresh runs of each optimizer's best

task: optim_hparams.trainer.digits:mlp

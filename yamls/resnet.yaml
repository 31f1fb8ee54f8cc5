# A ResNet from scratch: SGD with momentum, and the lr cut to a tenth twice.
optimizer:
  sgd:
    lr: 0.05
    momentum: 0.9
    nesterov: true
    weight_decay: 5e-4

param_groups:
  no_decay: [bias, norm]

scheduler:
  multistep: {t_warmup: 2ep, milestones: [50%, 75%], gamma: 0.1}
max_duration: 15ep  # 90ep on ImageNet

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:resnet

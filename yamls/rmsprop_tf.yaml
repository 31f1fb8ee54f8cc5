# RMSprop as TensorFlow 1 and timm have it, for EfficientNet and MobileNet recipes.
# optim-hparams train -f yamls/rmsprop_tf.yaml
optimizer:
  rmsprop_tf:
    lr: 3e-3
    alpha: 0.9
    eps: 1e-3               # under the root, so it is far larger than torch's
    momentum: 0.9
    weight_decay: 1e-5
    centered: false
    decoupled_decay: false  # true: multiply the weights by 1 - lr * weight_decay
    lr_in_momentum: true

param_groups:
  no_decay: [bias, norm]

scheduler:
  cosine_decay: {t_warmup: 5%}
max_duration: 15ep

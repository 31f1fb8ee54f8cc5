optimizer:
  adamw: {lr: 1e-5, weight_decay: 0}
clip: 1.0

# Prodigy finds its own learning rate, so none is given. A schedule still helps.
optimizer:
  prodigy: {weight_decay: 0.01}

param_groups:
  no_decay: [bias, norm]

scheduler: cosine_decay
max_duration: 15ep

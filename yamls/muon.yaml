# Muon on the hidden matrices and AdamW on the rest, as one optimizer.
optimizer:
  adamw: {lr: 3e-3, weight_decay: 0.01}

param_groups:
  no_decay: [bias, norm, embedding, marked]
  rules:
    hidden_matrices:
      kind: hidden_matrix  # every matrix but the embeddings and the head
      optimizer:
        muon: {lr: 0.02, weight_decay: 0.01}

clip: 1.0  # one norm over both optimizers' parameters

scheduler:
  wsd: {t_warmup: 5%, t_decay: 40%}
max_duration: 15ep

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:mlp

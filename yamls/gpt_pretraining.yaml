# Pre-training a GPT: Muon on the hidden matrices, and AdamW on the embeddings, the head and the vectors.
optimizer:
  adamw: {lr: 3e-3, betas: [0.9, 0.95], weight_decay: 0}

param_groups:
  rules:
    hidden:
      kind: hidden_matrix
      optimizer:
        # Cautious decay shrinks a weight only where the update moves it towards 0 too.
        muon: {lr: 0.02, momentum: 0.95, weight_decay: 0.2, cautious_decay: true}

clip: 1.0  # one norm over both optimizers; it also skips any step whose gradients are not finite

scheduler:
  - wsd: {t_warmup: 2%, t_decay: 40%, shape: sqrt}  # lr: a short warm-up, a level stretch, and a cooldown to 0
  - piecewise: {field: momentum, only: [hidden], at: [0, 10%], values: [0.85, 0.95]}
  - linear_decay: {field: weight_decay}
max_duration: 400ba  # a real run would give its tokens, such as 1e10tok

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:transformer

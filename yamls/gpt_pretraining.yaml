# Pre-training a GPT: Muon on the hidden matrices, and AdamW on the embeddings, the head and the vectors.
# The figures are for a width of 64 and batches of 64. Override either: `width=256 batch_size=128`.
width: 64
batch_size: 64
batch_factor: "${sqrt(batch_size / 64)}"  # larger batches have less noise, and take a larger lr

optimizer:
  adamw: {lr: "${3e-3 * batch_factor}", betas: [0.9, 0.95], weight_decay: 0}

param_groups:
  rules:
    hidden:
      kind: hidden_matrix
      optimizer:
        # Cautious decay shrinks a weight only where the update moves it towards 0 too.
        # Muon's own scaling carries its lr across widths, and the decay falls as μP has it.
        muon: {lr: "${0.02 * batch_factor}", momentum: 0.95, weight_decay: "${0.2 * 64 / width}", cautious_decay: true}
    head: {kind: head, ndim: 2, lr_mult: "${64 / width}"}

clip: 1.0  # one norm over both optimizers; it also skips any step whose gradients are not finite

scheduler:
  - wsd: {t_warmup: 2%, t_decay: 40%, shape: sqrt}  # lr: a short warm-up, a level stretch, and a cooldown to 0
  - piecewise: {field: momentum, only: [hidden], at: [0, 10%], values: [0.85, 0.95]}
  - linear_decay: {field: weight_decay}
max_duration: 400ba  # a real run would give its tokens, such as 1e10tok

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:transformer
task_args: {width: "${width}"}

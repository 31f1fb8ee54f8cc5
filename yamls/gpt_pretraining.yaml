# Pre-training a GPT: AdamW with a short second-moment memory, a global clip, and cosine decay to a tenth.
optimizer:
  adamw:
    lr: 6e-4
    betas: [0.9, 0.95]
    weight_decay: 0.1

param_groups:
  no_decay: [bias, norm, embedding]  # a head that is tied to the embedding is exempt with it

clip: 1.0  # also skips any step whose gradients are not finite

scheduler:
  cosine_decay: {t_warmup: 5%, alpha_f: 0.1}
max_duration: 600ba  # a real run would give its tokens, such as 3e11tok

# For `optim-hparams train`: a small stand-in model on digits. Name your own task, or use Recipe.load.
task: optim_hparams.trainer.digits:transformer

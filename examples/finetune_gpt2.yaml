# From the clone's root: optim-hparams train -f examples/finetune_gpt2.yaml --task-arg text=YOUR_FILE.txt
optimizer:
  adamw: {lr: 2e-4, betas: [0.9, 0.95], weight_decay: 0.1}

param_groups:
  no_decay: [bias, norm, embedding]
  layer_decay: {rate: 0.9}

clip: 1.0

scheduler:
  cosine_decay: {t_warmup: 10%, alpha_f: 0.1}
max_duration: 40ba

task: examples.finetune_gpt2:task
batch_size: 4

# Schedule-free AdamW averages its weights in place of a decay, so the run may stop at any step.
optimizer:
  adamw_schedule_free: {lr: 1e-2, weight_decay: 0.01, warmup_steps: 20}

param_groups:
  no_decay: [bias, norm]

max_duration: 15ep

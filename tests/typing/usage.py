"""A user's code, for type checkers. Each ignore marks a mistake that they must find."""

import torch
from typing_extensions import assert_type

from optim_hparams import AdamWHparams, MuonHparams, Recipe, optim, registry

model = torch.nn.Linear(1, 1)
registry["adamw"](lr=1e-3, betas=(0.9, 0.95)).initialize_object(model.parameters(), clip=1.0)
assert_type(AdamWHparams(lr=1e-3, betas=(0.9, 0.95), cautious=True).lr, float)
AdamWHparams(1e-3, [0.9, 0.95])
MuonHparams(split=(768, 768, 768))
optim.AdamW(model.parameters(), betas=(0.9, 0.95), clip=1.0)

recipe = Recipe(optimizer="adamw", clip=1.0, scheduler="cosine_decay", max_duration=10)
lr: float = recipe.optimizer.lr
recipe.optimizer.lr = 2 * lr
optimizer, scheduler = recipe.build(model, resume="config")
assert_type(optimizer.grad_norm, torch.Tensor | None)
optimizer.load_state_dict(optimizer.state_dict(), hparams="config")
optimizer.clip = 0.5
optim.set_clip(optimizer, None)

AdamWHparams(lrr=1e-3)  # type: ignore[call-arg]
AdamWHparams(betas=0.9)  # type: ignore[arg-type]
Recipe(optimiser="adamw")  # type: ignore[call-arg]
optimizer.grad_nrom  # type: ignore[attr-defined]  # noqa: B018

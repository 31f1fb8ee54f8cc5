"""A user's code, for type checkers. Each ignore marks a mistake that they must find."""

import torch
from typing_extensions import assert_type

from optim_hparams import AdamWHparams, MuonHparams, Plan, Recipe, Scheduler, optim, registry, scheduler_registry

model = torch.nn.Linear(1, 1)
registry["adamw"](lr=1e-3, betas=(0.9, 0.95)).initialize_object(model.parameters(), clip=1.0)
assert_type(AdamWHparams(lr=1e-3, betas=(0.9, 0.95), cautious=True).lr, float)
AdamWHparams(1e-3, [0.9, 0.95])
MuonHparams(split=(768, 768, 768))
optim.AdamW(model.parameters(), betas=(0.9, 0.95), clip=1.0, state_dtype=input())
assert_type(registry["muon"](ns_steps=3), MuonHparams)
assert_type(registry["adamw"]().initialize_object(model.parameters()).grad_norm, torch.Tensor | None)
assert_type(scheduler_registry["cosine_decay"](t_warmup="5%").alpha_f, float)
registry[input()](anything=1)

recipe = Recipe(optimizer="adamw", clip=1.0, scheduler="cosine_decay", max_duration=10)
lr: float = recipe.optimizer.lr
recipe.optimizer.lr = 2 * lr
optimizer, scheduler = recipe.build(model, resume="config")
assert_type(optimizer.grad_norm, torch.Tensor | None)
optimizer.load_state_dict(optimizer.state_dict(), hparams="config")
assert_type(scheduler, Scheduler)
assert_type(recipe.plan(model), Plan)
optim.AdamW(model.parameters(), clip=recipe.clip)
optimizer.clip = 0.5
optim.set_clip(optimizer, None)

AdamWHparams(lrr=1e-3)  # type: ignore[call-arg]
AdamWHparams(betas=0.9)  # type: ignore[arg-type]
Recipe(optimiser="adamw")  # type: ignore[call-arg]
optimizer.grad_nrom  # type: ignore[attr-defined]  # noqa: B018
registry["adamw"](momentum=0.9)  # type: ignore[call-arg]
registry["adamw"]().initialize_object(model.parameters(), clipp=1.0)  # type: ignore[call-arg]
scheduler_registry["cosine_decay"](gamma=0.1)  # type: ignore[call-arg]
optim.AdamW(model.parameters(), state_dtyp="8bit")  # type: ignore[call-arg]

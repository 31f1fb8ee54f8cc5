"""Each shipped recipe, with no code beside it, against the same recipe written by hand in plain torch."""

import math
from collections import OrderedDict

import torch
from torch import nn

from optim_hparams import Recipe
from tests.helpers import ROOT, noise

STEPS, STEPS_PER_EPOCH = 100, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        )
        return x + self.down(nn.functional.gelu(self.up(x)))


def transformer(embed):
    parts = {"embed": embed, "blocks": nn.Sequential(Block(), Block()), "norm": nn.LayerNorm(8)}
    return nn.Sequential(OrderedDict(**parts, head=nn.Linear(8, 11))).double()


def gpt():
    torch.manual_seed(0)
    return transformer(nn.Embedding(11, 8))


def gpt_loss(model, step):
    tokens = torch.randint(11, (4, 7), generator=torch.Generator().manual_seed(step))
    return 2 * nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def vit():
    torch.manual_seed(0)
    return transformer(nn.Linear(4, 8))


def vit_loss(model, step):
    return 30 * nn.functional.mse_loss(model(noise((4, 6, 4), step).double()), noise((4, 6, 11), -step).double())


def trained_by(name, model, loss):
    recipe = Recipe.load(ROOT / "yamls" / name, [f"--max_duration={STEPS}"])
    optimizer, scheduler = recipe.build(model, steps_per_epoch=STEPS_PER_EPOCH)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        scheduler.step()
    return optimizer


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


def newton_schulz(matrix):
    x = matrix / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x * math.sqrt(max(1, x.shape[0] / x.shape[1]))


def test_gpt_pretraining():
    model, norms = gpt(), []
    hidden = {param: torch.zeros_like(param) for param in model.blocks.parameters() if param.ndim == 2}
    adamw = torch.optim.AdamW([p for p in model.parameters() if p not in hidden], betas=(0.9, 0.95), weight_decay=0)
    for step in range(STEPS):
        factor = step / 2 if step < 2 else 1 - math.sqrt(max(step - 60, 0) / 40)
        momentum, decay = 0.85 + 0.1 * min(step / 10, 1), 0.2 * (1 - step / STEPS)
        model.zero_grad()
        gpt_loss(model, step).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        adamw.param_groups[0]["lr"] = 3e-3 * factor
        adamw.step()
        with torch.no_grad():
            for param, average in hidden.items():
                average.lerp_(param.grad, 1 - momentum)
                update = newton_schulz(param.grad.lerp(average, momentum))
                param -= 0.02 * factor * (update + decay * param * (update * param >= 0))
    assert max(norms) > 1

    trained_by("gpt_pretraining.yaml", ours := gpt(), gpt_loss)
    assert_same_weights(ours.state_dict(), model.state_dict())


def test_self_supervised_vision():
    def cosine(first, last, progress):
        return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2

    model, teacher, norms = vit(), vit(), []
    named = model.named_parameters()
    adamw = torch.optim.AdamW([{"params": [p], "is_head": name.startswith("head")} for name, p in named])
    for step in range(STEPS):
        lr = 3e-3 * (step / 10 if step < 10 else cosine(1, 0.002, (step - 10) / 90))
        model.zero_grad()
        vit_loss(model, step).backward()
        for group in adamw.param_groups:
            norms.append(nn.utils.clip_grad_norm_(group["params"], 3.0))
            group["lr"] = 0 if group["is_head"] and step < STEPS_PER_EPOCH else lr
            group["weight_decay"] = cosine(0.04, 0.4, step / STEPS) if group["params"][0].ndim > 1 else 0
        adamw.step()
        for average, param in zip(teacher.parameters(), model.parameters()):
            average.data.lerp_(param.data, 1 - cosine(0.996, 1, step / STEPS))
    assert max(norms) > 3

    optimizer = trained_by("self_supervised_vision.yaml", ours := vit(), vit_loss)
    assert_same_weights(ours.state_dict(), model.state_dict())
    with optimizer.averaged():
        assert_same_weights(ours.state_dict(), teacher.state_dict())

"""What our step is compared with."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from optim_hparams import optim
from optim_hparams.rules import Rule

from .measure import Step


class PlainLion(torch.optim.Optimizer):
    """torch has no Lion, so this is the loop that one would write."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if not self.state[param]:
                    self.state[param]["exp_avg"] = torch.zeros_like(param)
                average = self.state[param]["exp_avg"]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(average.lerp(param.grad, 0.1).sign_(), alpha=-group["lr"])
                average.lerp_(param.grad, 0.01)


class TextbookMuon(torch.optim.Optimizer):
    """torch's Muon with its defaults, but in fp32: five Newton-Schulz steps on each whole matrix."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if not self.state[param]:
                    self.state[param]["momentum_buffer"] = torch.zeros_like(param)
                momentum = self.state[param]["momentum_buffer"].lerp_(param.grad, 0.05)
                x, (rows, columns) = param.grad.lerp(momentum, 0.95), param.shape
                x = (x.T if rows > columns else x) / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(x.T if rows > columns else x, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)


def after_clipping(params: list[Tensor], step: Step) -> Step:
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step())


def with_grad_scale(params: list[Tensor], fused: Any) -> Step:
    """torch's fused step, dividing by the clip factor as it would by a loss scale."""

    def step() -> None:
        norm = torch.nn.utils.get_total_norm([param.grad for param in params], foreach=True)
        fused.grad_scale = (norm.float() + 1e-6).clamp(min=1.0)
        fused.step()
        del fused.grad_scale

    return step


def _add_to_all(param: Any, grad: Any, state: Any, c: Any) -> Any:
    state.first += grad
    if c.has_second:
        state.second += grad
    return param + grad


class _Touching(optim.FusedOptimizer):
    rule = Rule(
        "floor", {"first": 0.0, "second": 0.0}, lambda group, step: {"has_second": group["states"] == 2}, _add_to_all
    )


def floor(elements: int, weight_bytes: int, states: int, device: str) -> Callable[[], object]:
    """A kernel with next to no arithmetic, on one tensor, that reads and writes a step's bytes. On a GPU, a copy."""
    if device == "cuda":
        source = torch.ones(elements * (3 * weight_bytes + 8 * states) // 2, dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)
    weight = torch.ones(elements, dtype=torch.float32 if weight_bytes == 4 else torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    return _Touching([weight], {"lr": 1.0, "states": states}, rounding="nearest").step

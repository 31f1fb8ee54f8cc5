"""The ways to hold AdamW's weights and state that the memory and text benchmarks compare."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optim_hparams import optim


class Setup(NamedTuple):
    weights: torch.dtype = torch.float32
    state: str = "fp32"  # a `state_dtype`, or the name of a peer
    rounding: str = "nearest"
    in_backward: bool = False

    def optimizer(self, model: nn.Module, **settings: Any) -> Any:
        if self.state == "torch":
            return torch.optim.AdamW(model.parameters(), fused=True, **settings)
        if self.state == "bitsandbytes":
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(model.parameters(), **settings)
        return optim.AdamW(model.parameters(), state_dtype=self.state, rounding=self.rounding, **settings)

    def backward_and_step(self, optimizer: Any, loss: Tensor) -> None:
        if self.in_backward:
            with optimizer.stepping_in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


SETUPS = {
    "torch's fused AdamW, fp32": Setup(state="torch"),
    "bitsandbytes' AdamW8bit, fp32 weights": Setup(state="bitsandbytes"),
    "fp32 weights, 8-bit state": Setup(state="8bit"),
    "bf16 weights, 8-bit state, kahan": Setup(torch.bfloat16, "8bit", "kahan"),
    "bf16 weights, 8-bit state, stochastic": Setup(torch.bfloat16, "8bit", "stochastic"),
    "the same, stepping in backward": Setup(torch.bfloat16, "8bit", "stochastic", in_backward=True),
}

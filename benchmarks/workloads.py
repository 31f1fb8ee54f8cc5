"""The tensors to step."""

from collections.abc import Sequence

import torch
from torch import Tensor

Shapes = Sequence[tuple[int, ...]]


def gpt2_shapes(width: int, vocabulary: int) -> Shapes:
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (1024, width), *[*norm, *attention, *norm, *feed_forward] * 12, *norm]


WORKLOADS = {"large": gpt2_shapes(768, 50257), "medium": gpt2_shapes(256, 5000), "many": [(64, 64)] * 1000}


class Tensors:
    """Parameters with two sets of random gradients, since in training their addresses change every step."""

    def __init__(self, shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> None:
        def random() -> list[Tensor]:
            return [torch.randn(shape, device=device).to(dtype) for shape in shapes]

        self.params = [param.requires_grad_() for param in random()]
        self._grads = [random(), random()]
        self.next_gradients()

    def next_gradients(self) -> None:
        self._grads.reverse()
        for param, grad in zip(self.params, self._grads[0]):
            param.grad = grad

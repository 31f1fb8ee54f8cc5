"""From a parameter and its gradient to the plain local tensors that back ends take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import is_fake, is_lazy_zero, shard_of
from ..backends.devices import abilities_of
from ..backends.memory import is_backed, is_dense, is_plain, repeats_elements, same_order
from ..compiler.program import HALF_DTYPES, Program
from .sharding import is_dtensor, placed_like

FLOATS = (torch.float32, torch.float64, *HALF_DTYPES)


def local(tensor: Any) -> Any:
    """This process's shard, with complex numbers as pairs of reals. It shares the tensor's memory."""
    if is_dtensor(tensor):
        tensor = shard_of(tensor)
        if hasattr(tensor, "wait"):  # the result of a collective that may still be running
            tensor = tensor.wait()
    return torch.view_as_real(tensor) if isinstance(tensor, Tensor) and tensor.is_complex() else tensor


def has_values(tensor: Tensor) -> bool:
    """Meta and fake tensors have only a shape. A step gives them their state, and computes nothing."""
    return not (tensor.is_meta or is_fake(tensor))


def conformed(grad: Any, param: Tensor) -> Any:
    """The local gradient, with its values in memory in the parameter's order. It is copied only if it must be."""
    if grad.layout != torch.strided:
        return grad
    grad, param = placed_like(grad, param), local(param)
    if is_lazy_zero(local(grad.resolve_conj())):
        return torch.zeros_like(param)
    grad = local(grad.resolve_conj())
    require_memory(grad, "its gradient")
    grad = grad.resolve_neg()
    if grad.shape != param.shape or grad.device != param.device or same_order(grad, param) or not is_dense(param):
        return grad
    return torch.empty_like(param, dtype=grad.dtype).copy_(grad)


def require_memory(tensor: Tensor, what: str) -> None:
    if is_plain(tensor) and abilities_of(tensor.device).has_addresses and not is_backed(tensor):
        raise ValueError(f"the storage of {what} has been freed or shrunk")


def check_parameter(param: Tensor) -> None:
    if param.layout != torch.strided:
        raise ValueError(f"it is stored as {param.layout}, and only dense parameters can be stepped. Use .to_dense()")
    weight = local(param)
    if weight.dtype not in FLOATS:
        raise ValueError(f"it is {weight.dtype}; fp64, fp32, bf16 and fp16 can be stepped")
    if repeats_elements(weight):
        raise ValueError("it is an expanded view, whose elements share memory")
    if weight.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("it was made under inference_mode, so it cannot be changed outside it. Use a .clone() of it")
    require_memory(weight, "the parameter")


def check_gradient(grad: Tensor, weight: Tensor, needs_dense: str | None) -> None:
    """`needs_dense` names the optimizer, if that takes no sparse gradients."""
    if grad.layout != torch.strided and (needs_dense or not grad.is_sparse):
        raise RuntimeError(f"its gradient is sparse, which {needs_dense or 'this optimizer'} does not take; SGD does")
    if grad.dtype not in FLOATS:
        raise ValueError(f"its gradient is {grad.dtype}; fp64, fp32, bf16 and fp16 can be stepped")
    if grad.shape != weight.shape or grad.device != weight.device:
        raise ValueError(f"it is {describe(weight)}, but its gradient is {describe(grad)}")


def describe(value: Any) -> str:
    return f"{tuple(value.shape)} on {value.device}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def kernel_obstacle(program: Program, grad: Tensor, written: Sequence[Tensor]) -> str | None:
    """Why no kernel can step this parameter, if none can. `written` is the local parameter, then its state."""
    if grad.is_sparse:
        return "its gradient is sparse"
    if odd := [tensor for tensor in (*written, grad) if not is_plain(tensor)]:
        kind = "meta tensor" if odd[0].is_meta else type(odd[0]).__name__
        return f"it, its gradient or its state is a {kind}, whose memory only its own operations understand"
    if not is_dense(written[0]) or written[0].is_neg():
        return "it is a view with gaps between its elements"
    if program.needs_matrix_order and not (written[0].is_contiguous() and max(written[0].shape, default=0) < 2**30):
        return "the rule works on rows, and these do not lie one after another in memory, or are too long"
    return None

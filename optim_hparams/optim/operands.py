"""From a parameter, its gradient and its state to the plain local tensors that back ends take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backends.memory import is_backed, is_dense, repeats_elements, same_order
from ..backends.program import HALF_DTYPES
from .options import STATE_DTYPES
from .sharding import is_dtensor, placed_like

_FLOATS = (torch.float32, torch.float64, *HALF_DTYPES)


def local(tensor: Any) -> Any:
    """This process's shard, with complex numbers as pairs of reals. It shares the tensor's memory."""
    if is_dtensor(tensor):
        tensor = tensor.to_local()
        if hasattr(tensor, "wait"):  # the result of a collective that may still be running
            tensor = tensor.wait()
    return torch.view_as_real(tensor) if isinstance(tensor, Tensor) and tensor.is_complex() else tensor


def local_gradient(grad: Any, param: Tensor) -> Any:
    """The local gradient, copied into the parameter's order if it has another."""
    if grad is None or grad.layout != torch.strided:
        return grad
    grad, param = local(placed_like(grad, param).resolve_conj()).resolve_neg(), local(param)
    if grad.shape != param.shape or grad.device != param.device or same_order(grad, param) or not is_dense(param):
        return grad
    return torch.empty_like(param, dtype=grad.dtype).copy_(grad)


def check_operands(param: Tensor, grad: Tensor, state: dict[str, Any], names: list[str]) -> None:
    """Refuse local tensors that no back end can step. `names` are the state tensors in use."""
    if param.dtype not in _FLOATS or grad.dtype not in _FLOATS:
        raise ValueError(f"it is {param.dtype} with a {grad.dtype} gradient; fp64, fp32, bf16 and fp16 can be stepped")
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(f"it is {_describe(param)}, but its gradient is {_describe(grad)}")
    if repeats_elements(param):
        raise ValueError("it is an expanded view, whose elements share memory")
    tensors: dict[str, Tensor | None] = {"the parameter": param, "its gradient": grad}
    for name in names:
        value = local(state.get(name))
        if value is not None and (not isinstance(value, Tensor) or value.shape != param.shape):
            raise ValueError(
                f"it is {_describe(param)}, but its state {name!r} is {_describe(value)}. "
                "After resizing a parameter, resize its state too or delete it with `del optimizer.state[param]`"
            )
        tensors[f"its state {name!r}"] = value
    for what, tensor in tensors.items():
        if tensor is not None and tensor.layout == torch.strided and not is_backed(tensor):
            raise ValueError(f"the storage of {what} has been freed or shrunk")


def _describe(value: Any) -> str:
    return f"{tuple(value.shape)} on {value.device}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def real_state_dtype(option: str, param_dtype: torch.dtype) -> torch.dtype:
    if option != "auto":
        return STATE_DTYPES[option]
    return torch.float32 if param_dtype in HALF_DTYPES else param_dtype


def new_state(param: Tensor, option: str, content: Tensor | float) -> Tensor:
    """A state tensor of its own, laid out like `param`."""
    if param.is_complex() and option != "auto":
        raise ValueError(f"state_dtype={option} cannot hold the state of a complex parameter")
    state = torch.empty_like(param, dtype=real_state_dtype(option, param.dtype), requires_grad=False)
    if not isinstance(content, Tensor):
        local(state).fill_(content)
        return state
    content = content.detach()
    if is_dtensor(param) and not is_dtensor(content):
        from torch.distributed.tensor import distribute_tensor

        content = distribute_tensor(content, param.device_mesh, param.placements)  # type: ignore[attr-defined]
    elif is_dtensor(content) and not is_dtensor(param):
        content = content.full_tensor()  # type: ignore[attr-defined]
    return state.copy_(content.to_dense() if content.is_sparse else placed_like(content, param))


def fits(state: Tensor, param: Tensor, dtype: torch.dtype) -> bool:
    """Whether a local state tensor can be used as it is."""
    if state.dtype != dtype or state.device != param.device or state.layout != torch.strided or state.is_neg():
        return False
    return same_order(state, param) if is_dense(param) else not repeats_elements(state)

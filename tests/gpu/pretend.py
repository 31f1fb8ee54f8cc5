"""A pretend GPU, so that the CUDA branches run where there is none.

Tensors that are made on "cuda" lie in host memory, and Triton's interpreter runs the kernels. What is simulated is the
rules: such tensors do not mix with the host's, kernels reach only them and pinned ones, and reading one means waiting.
It knows nothing of time, streams, races, or the code that Triton's compiler makes.
"""

import contextlib
import dataclasses
import types
import weakref
from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from optim_hparams.backends import choice, devices

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_ask_device = devices._abilities_of.__wrapped__

_ASK_NOTHING = ("empty", "new_empty", "_unsafe_view", "is_set_to", "_local_scalar_dense")  # as beginnings of names
_READ_THE_DEVICE = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "unique")


@dataclasses.dataclass
class Seen:
    """What happened inside `PretendGpu.watching()`."""

    operations: Counter = dataclasses.field(default_factory=Counter)  # launches, copies and torch's own, but no views
    waits: list = dataclasses.field(default_factory=list)  # for work that was queued inside the block
    peak_bytes: int = 0  # on the device


class PretendGpu:
    def __init__(self):
        self.runs_kernels = self.has_float64 = True
        self.recorded_streams = []
        self._on_device, self._pinned = weakref.WeakSet(), weakref.WeakSet()
        self._target = None  # the device that the call in progress was told to make its result on
        self._queued = 0  # operations so far
        self._seen, self._queued_before, self._is_watching = Seen(), 0, False
        self.reachable = np.zeros((0, 2), np.uint64)

    def become(self, card):
        """Such as sm_75 or gfx90a. For mps or xpu, it has what is assumed of those, and no Triton."""
        patch, ask = self._monkeypatch, _ask_device
        properties = types.SimpleNamespace(major=int(card[3:-1]) if card[:3] == "sm_" else 9, gcnArchName=card)
        with patch.context() as briefly:
            briefly.setattr(torch.version, "hip", "7.0" if card.startswith("gfx") else None)
            briefly.setattr(torch.cuda, "is_available", lambda: True)
            briefly.setattr(torch.cuda, "get_device_properties", lambda device: properties)
            abilities = ask(torch.device(card) if card in ("mps", "xpu") else CUDA)
        patch.setattr(devices, "_abilities_of", lambda device: abilities if device.type == "cuda" else ask(device))
        self.has_float64 = abilities.has_float64

    def holds(self, tensor):
        return _has_memory(tensor) and tensor.untyped_storage() in self._on_device

    def bytes_in_use(self):
        return sum(storage.nbytes() for storage in self._on_device)

    def is_pinned(self, tensor):
        return _has_memory(tensor) and tensor.untyped_storage() in self._pinned

    @contextlib.contextmanager
    def watching(self):
        self._seen, self._queued_before = (seen := Seen()), self._queued
        self._is_watching = True
        yield seen
        self._seen, self._is_watching = Seen(), False

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        from triton.runtime import interpreter

        self._monkeypatch = monkeypatch
        functions, engine = _Functions(self), torch.autograd._engine_run_backward
        launch, builder = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder

        def backward(*args, **kwargs):  # torch has left the mode on its way here, but hooks need it
            with functions:
                return engine(*args, **kwargs)

        monkeypatch.setattr(torch.autograd, "_engine_run_backward", backward)
        monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *args, **kw: self.launch(launch, args, kw))
        monkeypatch.setattr(builder, "create_masked_load", self._fenced(builder.create_masked_load, mask_at=0))
        monkeypatch.setattr(builder, "create_masked_store", self._fenced(builder.create_masked_store, mask_at=1))
        monkeypatch.setattr(Tensor, "record_stream", lambda tensor, stream: self.recorded_streams.append(stream))
        monkeypatch.setattr(torch.cuda, "Event", lambda: _Event(self))
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: "the only stream")
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: self._wait("synchronize"))
        monkeypatch.setattr(choice, "triton_is_interpreted", lambda: False)
        monkeypatch.setattr(choice, "_faults", {})
        with functions, _Operations(self):
            yield self

    def _queue(self, name):
        self._queued += 1
        self._seen.operations[name] += 1

    def _wait(self, why, until=None):
        if (self._queued if until is None else until) > self._queued_before:
            self._seen.waits.append(why)

    def _make_on(self, device, function, /, *args, **kwargs):
        self._target = torch.device(device).type
        try:
            return function(*args, **kwargs)
        finally:
            self._target = None

    def launch(self, launch, args, kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if not all(self.holds(own) or self.is_pinned(own) for own in args if isinstance(own, Tensor)):
                raise ValueError("a kernel was given a host tensor")
            self._queue("launch")
            spans = [(own.data_ptr(), own.data_ptr() + own.nbytes()) for own in (*self._on_device, *self._pinned)]
            self.reachable = np.array(sorted([(0, 0), *spans]), np.uint64)
            return launch(*args, **kwargs) if self.runs_kernels else None

    def _fenced(self, access, mask_at):
        def fenced(builder, pointers, *args):
            addresses = pointers.data[args[mask_at].data.astype(bool)]
            starts, stops = self.reachable.T
            if (addresses >= stops[starts.searchsorted(addresses, "right") - 1]).any():
                raise RuntimeError("a kernel reached for host memory")
            return access(builder, pointers, *args)

        return fenced


def _has_memory(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


class _Event:
    def __init__(self, gpu):
        self._gpu, self._after = gpu, 0

    def record(self, stream=None):
        self._after = self._gpu._queued

    def synchronize(self):
        self._gpu._wait("an event", self._after)


class _Functions(TorchFunctionMode):
    """Python's side: what a tensor says of its device, and the calls that name one."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name in ("to", "cpu", "cuda") and first is not None and not first.is_meta:
            return self._moved(first, *(args[1:] if name == "to" else [name]), **kwargs)
        if name == "is_pinned":
            return gpu.is_pinned(first)
        if name == "pin_memory":
            return self._pinned(first.clone())
        if first is not None and gpu.holds(first):
            if name in (answers := {"device": CUDA, "is_cuda": True, "is_cpu": False}):
                return answers[name]
            if name == "numpy" and not kwargs.get("force"):
                raise TypeError("can't convert a cuda tensor to numpy")
            if name in ("numpy", "tolist"):
                gpu._wait(name)
                with _disable_current_modes():
                    return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return self._pinned(gpu._make_on(CPU, function, *args, **kwargs))
        device = kwargs.get("device")
        if device is None or torch.device(device).type == "meta":
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor"):
            return self._moved(function(*args, **{**kwargs, "device": None}), device)
        return gpu._make_on(device, function, *args, **{**kwargs, "device": CPU})

    def _pinned(self, tensor):
        self._gpu._pinned.add(tensor.untyped_storage())
        return tensor

    def _moved(self, tensor, *args, copy=False, **kwargs):
        gpu = self._gpu
        if args and isinstance(args[0], Tensor):
            args = (CUDA if gpu.holds(args[0]) else args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, order = torch._C._nn._parse_to(*args, **kwargs)
        here = CUDA if gpu.holds(tensor) else CPU
        there = here if device is None else device
        if there.type == "meta":
            return tensor.to(*args, **kwargs)
        moves, order = there.type != here.type, order or torch.preserve_format
        result = gpu._make_on(there, tensor.to, dtype or tensor.dtype, copy=copy or moves, memory_format=order)
        if moves and not (non_blocking and gpu.is_pinned(tensor)):
            gpu._wait("a blocking copy")
        return result


class _Operations(TorchDispatchMode):
    """The dispatcher's side: where each result lies, and what each operation asks of the device."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        gpu, name = self._gpu, function.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            given = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor) and _has_memory(own)]
            on_host = [own for own in given if not gpu.holds(own)]
            uses_device = len(on_host) < len(given)
            if (uses_device or gpu._target == "cuda") and not function.is_view and not name.startswith(_ASK_NOTHING):
                gpu._queue(name)
            if uses_device and name in _READ_THE_DEVICE:
                gpu._wait(name)
            if uses_device and on_host and gpu._target is None:
                self._check_mixture(name, args, given, on_host)

            result = function(*args, **(kwargs or {}))
            if not function.is_view and (gpu._target == "cuda" if gpu._target else uses_device):
                made = (own for own in tree_leaves(result) if isinstance(own, Tensor) and _has_memory(own))
                made = list(made)
                if not gpu.has_float64 and any(tensor.dtype == torch.float64 for tensor in made):
                    raise RuntimeError(f"{name}: this device has no float64")
                gpu._on_device.update(own.untyped_storage() for own in made if not any(own is old for old in given))
                if gpu._is_watching:
                    gpu._seen.peak_bytes = max(gpu._seen.peak_bytes, gpu.bytes_in_use())
            return result

    def _check_mixture(self, name, args, given, on_host):
        gpu = self._gpu
        if "copy" in name:
            if not (args[2:] == (True,) and all(map(gpu.is_pinned, on_host))):
                gpu._wait("a blocking copy")
        elif name.startswith("index") and gpu.holds(given[0]) and not any(own.is_floating_point() for own in on_host):
            gpu._wait("an index on the host")
        elif name != "is_set_to" and (any(own.ndim for own in on_host) or (name[-1] == "_" and on_host[0] is given[0])):
            raise RuntimeError(f"{name} got tensors on two devices")

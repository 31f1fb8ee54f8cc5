"""What is assumed of each of torch's private names, and that no other file uses one."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from optim_hparams import _torch, optim
from tests.helpers import ROOT, param

PRIVATE = re.compile(
    r"torch(\.\w+)*\._(?!_|foreach)|nn\.modules\.\w+\._|"
    r"\b_(local_tensor|is_zerotensor|modules|parameters|non_persistent\w*|opt_called|wrapped_by_lr_sched|step_count)\b"
)


def test_no_other_file_uses_a_private_name():
    files = (path for path in (ROOT / "optim_hparams").rglob("*.py") if path.name != "_torch.py")
    assert [path.name for path in files if PRIVATE.search(path.read_text())] == []


def source_of(module):
    return (Path(torch.__file__).parent / module).read_text()


@pytest.mark.parametrize("make_guard", [_torch.torch_guard, _torch.PortableGuard])
def test_both_guards_tell_layouts_apart(make_guard):
    tensor = torch.zeros(2, 3)
    check = make_guard([tensor]).check
    others = [tensor.double(), tensor.view(3, 2), torch.zeros(3, 2).T, tensor.to("meta"), tensor.to_sparse(), None]
    assert check(torch.ones(2, 3))
    assert [check(other) for other in others] == [False] * 6


def test_compiled_code_calls_a_disabled_function_as_it_is():
    seen = []
    inner = _torch.disable_dynamo(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (inner(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False]


def test_fake_tensors_and_leaving_their_mode():
    with FakeTensorMode():
        assert _torch.is_fake(torch.ones(1))
        with _torch.untraced():
            assert not _torch.is_fake(torch.ones(1)) and not torch.is_grad_enabled()
        assert _torch.is_fake(torch.ones(1)) and torch.is_grad_enabled()


def test_autograds_zeros_may_be_lazy():
    weight = param([1.0])
    assert _torch.is_lazy_zero(torch.autograd.grad(weight.sgn().sum(), weight)[0])
    assert not _torch.is_lazy_zero(torch.zeros(1))


def test_the_names_that_sharding_and_wrappers_use():
    """tests/distributed runs the real things."""
    assert "_local_tensor: torch.Tensor" in source_of("distributed/tensor/_api.py")
    assert _torch.shards_of([plain := torch.ones(1), None]) == [plain, None]
    assert "_is_flat_param = True" in source_of("distributed/fsdp/_flat_param.py")
    for name in ("_fsdp_flattened", _torch.WRAPPERS["FullyShardedDataParallel"]):
        assert f'"{name}"' in source_of("distributed/fsdp/_common_utils.py")
    layer = nn.Linear(1, 1)
    for wrapper in (nn.DataParallel(layer), torch.compile(layer), checkpoint_wrapper(layer)):
        (attribute,) = (
            _torch.WRAPPERS[cls.__name__] for cls in type(wrapper).__mro__ if cls.__name__ in _torch.WRAPPERS
        )
        assert getattr(wrapper, attribute) is layer


def test_a_modules_tables():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    buffers = _torch.buffer_table(norm)
    assert list(_torch.child_table(nn.Sequential(norm, norm)).values()) == [norm, norm]
    assert list(_torch.parameter_table(norm)) == ["weight", "bias"]
    assert norm.double().running_mean is buffers["running_mean"]
    assert [name for name in buffers if not _torch.is_saved_buffer(norm, name)] == ["cache"]
    assert issubclass(nn.InstanceNorm2d, _torch.NormBase) and issubclass(nn.ConvTranspose1d, _torch.ConvBase)


def test_hooks_come_in_the_order_in_which_torch_calls_them():
    optimizer, called = torch.optim.SGD([param([1.0], 1.0)]), []
    hooks = [lambda *_, number=number: called.append(number) for number in range(4)]
    optimizer.register_step_pre_hook(hooks[0]), optimizer.register_step_post_hook(hooks[1])
    with register_optimizer_step_pre_hook(hooks[2]), register_optimizer_step_post_hook(hooks[3]):
        optimizer.step()
        listed = _torch.hooks_of(optimizer, "step_pre") + _torch.hooks_of(optimizer, "step_post")
    assert [hooks.index(hook) for hook in listed if hook in hooks] == called
    for event in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{event}_hook")(hooks[0])
        assert _torch.hooks_of(optimizer, event) == hooks[:1]
    assert sum(map(_torch.holds_hooks, vars(optimizer))) == 6


def test_what_a_scheduler_and_a_loss_scaler_look_for():
    optimizer = torch.optim.SGD([param([1.0], 1.0)], lr=0.5, fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert getattr(optimizer, _torch.TAKES_LOSS_SCALE) and hasattr(optimizer.step, _torch.WATCHED)
    setattr(optimizer, _torch.STEPPED, True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert getattr(scheduler, _torch.SCHEDULER_CALLS) == 2
    assert getattr(scheduler, _torch.LAST_LRS) == scheduler.get_last_lr() == [0.05]


def test_a_profiler_sees_the_step():
    optimizer = optim.SGD([weight := param([1.0])], lr=0.1)
    weight.grad = torch.ones(1)
    assert not _torch.is_step_watched(optimizer)
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


def test_who_else_uses_a_tensor():
    tensor = torch.zeros(3)
    assert (_torch.is_held_by_torch(tensor), _torch.shares_storage(tensor)) == (False, False)
    other = tensor.data
    assert (_torch.is_held_by_torch(tensor), _torch.shares_storage(tensor)) == (False, True)
    other = tensor[1:]
    assert _torch.is_held_by_torch(tensor) and other is not tensor

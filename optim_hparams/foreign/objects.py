"""Settings that other libraries keep on the optimizer itself, as options of ours."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._errors import brief

_BNB_USUAL = {"min_8bit_size": 4096, "max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100}


class Held(NamedTuple):
    """How an optimizer holds its state."""

    options: dict[str, Any]
    in_fp32: frozenset[int] = frozenset()  # the ids of parameters that are exempt from 8-bit state
    is_paged: bool = False


def by_bitsandbytes(optimizer: Any) -> Held:
    """Its global manager may give single parameters other settings, as Trainer does for embeddings."""
    manager, params = optimizer.mng, [param for group in optimizer.param_groups for param in group["params"]]
    overrides = {id(getattr(module, name)): own for module, name, own in manager.module_weight_config_triple}
    overrides |= manager.pid2config
    bits = {}
    for param in params:
        own = dict(overrides.get(id(param), {}))
        bits[id(param)] = own.pop("optim_bits", optimizer.args.optim_bits)
        if own:
            raise ValueError(f"bitsandbytes' GlobalOptimManager sets {', '.join(own)} for a parameter. Use a group")
    for name, usual in _BNB_USUAL.items():
        if (value := getattr(optimizer.args, name, usual)) != usual:
            raise ValueError(f"bitsandbytes' optimizer has {name}={brief(value)}, which ours lacks")
    if 8 not in bits.values():
        return Held({}, is_paged=optimizer.is_paged)
    return Held({"state_dtype": "8bit"}, frozenset(key for key, own in bits.items() if own != 8), optimizer.is_paged)


def by_torchao(optimizer: Any) -> Held:
    options = {"rounding": "stochastic"} if optimizer.bf16_stochastic_round else {}
    is_quantised = optimizer.block_size != float("inf")
    return Held({**options, "state_dtype": "8bit"} if is_quantised else options)

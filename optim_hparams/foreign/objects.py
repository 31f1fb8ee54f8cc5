"""Settings that other libraries keep on the optimizer itself, as options of ours."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._errors import brief

_BNB_USUAL = {"min_8bit_size": 4096, "max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100}


class StateOptions(NamedTuple):
    """How an optimizer holds its state."""

    options: dict[str, Any]
    in_fp32: frozenset[int] = frozenset()  # the ids of parameters that are exempt from 8-bit state
    is_paged: bool = False


def by_bitsandbytes(optimizer: Any) -> StateOptions:
    """bitsandbytes' global manager may give single parameters other settings, as Trainer does for embeddings."""
    manager, params = optimizer.mng, [param for group in optimizer.param_groups for param in group["params"]]
    overrides = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    overrides |= manager.pid2config
    bits = {}
    for param in params:
        config = dict(overrides.get(id(param), {}))
        bits[id(param)] = config.pop("optim_bits", optimizer.args.optim_bits)
        if config:
            raise ValueError(f"bitsandbytes' GlobalOptimManager sets {', '.join(config)} for a parameter. Use a group")
    for name, usual in _BNB_USUAL.items():
        if (value := getattr(optimizer.args, name, usual)) != usual:
            raise ValueError(f"bitsandbytes' optimizer has {name}={brief(value)}, which ours lacks")
    if 8 not in bits.values():
        return StateOptions({}, is_paged=optimizer.is_paged)
    return StateOptions(
        {"state_dtype": "8bit"}, frozenset(key for key, width in bits.items() if width != 8), optimizer.is_paged
    )


def by_torchao(optimizer: Any) -> StateOptions:
    options = {"rounding": "stochastic"} if optimizer.bf16_stochastic_round else {}
    is_quantised = optimizer.block_size != float("inf")
    return StateOptions({**options, "state_dtype": "8bit"} if is_quantised else options)

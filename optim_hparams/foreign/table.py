"""The one table of other libraries' optimizers that have an equivalent here."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import objects, states
from .entry import Foreign, Group, State


def _has(*keys: str) -> Callable[[Group, State], bool]:
    return lambda group, state: all(key in group for key in keys)


def _bnb(is_this_kind: Callable[[tuple[float, ...], float], bool]) -> Callable[[Group, State], bool]:
    """A test for a bitsandbytes checkpoint. All its optimizers have `betas` and `eps`, whose values tell them apart."""

    def saved_by_it(group: Group, state: State) -> bool:
        is_its = "state1" in states.unwrapped_bnb(state) or (not state and {"alpha", "t_alpha"} <= group.keys())
        return is_its and {"betas", "eps"} <= group.keys() and is_this_kind(tuple(group["betas"]), group["eps"])

    return saved_by_it


def _torchao(group: Group, state: State) -> bool:
    return any(map(states.is_torchaos, state.values())) or (
        isinstance(group.get("lr"), Tensor) and "maximize" not in group
    )


_BITS = "(8bit|32bit)?"
_MUON_EXTRAS = ("ns_dtype", "iteration", "row_beta", "matrices", "split")
# timm's own way to scale the decay, and what it notes for that.
_TIMM: dict[str, Any] = {"renamed": {"caution": "cautious"}, "unused": ("max_lr_snapshot",)}
_TIMM_LACKING = {"corrected_weight_decay": False}

TABLE = (
    Foreign("torch", "Adam", "adam", "adam"),
    Foreign("torch", "AdamW", "adamw", "adam", in_trainer="adamw_(hf|apex_fused|torch(_fused|_xla|_npu_fused)?)"),
    Foreign("torch", "RAdam", "radam", "radam"),
    Foreign("torch", "SGD", "sgd", "sgd", in_trainer="sgd"),
    Foreign("torch", "RMSprop", "rmsprop", "rmsprop", in_trainer="rmsprop"),
    Foreign("torch", "Adafactor", "adafactor", "adafactor"),
    Foreign("torch", "Muon", "muon", "muon", _has("ns_steps"), unsaved=_MUON_EXTRAS),
    Foreign(
        "timm", "AdamWLegacy", "adamw", "adam", _has("amsgrad", "caution"), **_TIMM,
        implied={"decoupled_weight_decay": True}, lacking={**_TIMM_LACKING, "clipping_threshold": None},
    ),
    Foreign("timm", "Lion", "lion", "lion", _has("betas", "caution"), **_TIMM, lacking=_TIMM_LACKING),
    Foreign("timm", "RMSpropTF", "rmsprop_tf", "rmsprop_tf", _has("lr_in_momentum"), **_TIMM, lacking=_TIMM_LACKING),
    Foreign(
        "timm", "Lamb", "lamb", "lamb", _has("grad_averaging"),
        renamed={"bias_correction": "debias", "caution": "cautious", "max_grad_norm": "clip"},
        implied={"clamp_value": math.inf, "adam": False},
        lacking={**_TIMM_LACKING, "grad_averaging": True, "decoupled_decay": False},
        unused=("max_lr_snapshot", "step"), state=states.with_the_groups_count,
    ),
    Foreign(
        "timm", "Lars", "lars", "lars", _has("trust_coeff"),
        renamed={"trust_coeff": "trust_coefficient"}, lacking={"trust_clip": False, "always_adapt": False},
    ),
    Foreign(
        "bitsandbytes", f"(Paged)?AdamW?{_BITS}", "adamw", "adam", _bnb(lambda betas, eps: len(betas) == 2),
        implied={"amsgrad": False, "decoupled_weight_decay": True},  # its Adam decays as AdamW does too
        unused=("alpha", "t_alpha", "t_beta3"), state=states.from_bnb("exp_avg", "exp_avg_sq"),
        held=objects.by_bitsandbytes, in_trainer="adamw(_bnb)?",
    ),
    Foreign(
        "bitsandbytes", f"(Paged)?AdEMAMix{_BITS}", "ademamix", "ademamix", _bnb(lambda betas, eps: len(betas) == 3),
        state=states.from_bnb(("exp_avg", "slow_avg"), "exp_avg_sq"),
        held=objects.by_bitsandbytes, in_trainer="ademamix",
    ),
    Foreign(
        "bitsandbytes", f"(Paged)?Lion{_BITS}", "lion", "lion", _bnb(lambda betas, eps: betas[1] > 0 == eps),
        unused=("eps",), state=states.from_bnb("exp_avg"), held=objects.by_bitsandbytes, in_trainer="lion",
    ),
    Foreign(
        "bitsandbytes", f"SGD{_BITS}", "sgd", "sgd", _bnb(lambda betas, eps: betas[1] == 0 == eps),
        implied=lambda group: {"momentum": group["betas"][0], "dampening": 0.0, "nesterov": False},
        unused=("betas", "eps"), first_beta="momentum",
        state=states.from_bnb("momentum_buffer"), held=objects.by_bitsandbytes,
    ),
    Foreign(
        "bitsandbytes", f"RMSprop{_BITS}", "rmsprop", "rmsprop", _bnb(lambda betas, eps: betas[0] > 0 < eps),
        implied=lambda group: {"alpha": group["betas"][0], "momentum": 0.0, "centered": False},  # it never uses its own
        unused=("betas",), first_beta="alpha", state=states.from_bnb("square_avg"),
        held=objects.by_bitsandbytes, in_trainer="rmsprop_bnb",
    ),
    *(
        Foreign(
            "torchao", classes, key, "adam", _torchao,
            implied=lambda group: {"lr": float(group["lr"])}, state=states.dequantized, held=objects.by_torchao,
        )
        for classes, key in (("_AdamW|AdamW(8bit|4bit|Fp8)", "adamw"), ("Adam(8bit|4bit|Fp8)", "adam"))
    ),
    Foreign(
        "transformers", "Adafactor", "adafactor_hf", "adafactor_hf", _has("clip_threshold"),
        implied={"relative_step": False, "warmup_init": False}, lacking={"relative_step": False, "warmup_init": False},
        state=states.without("RMS"), in_trainer="adafactor",
    ),
    Foreign(
        "torch_optimizer", "Lamb", "lamb", "lamb", _has("betas"),
        attributes=("clamp_value", "adam", "debias"), unsaved=("always_adapt", "trust_clip"),
        state=states.without("weight_norm", "adam_norm", "trust_ratio"),
    ),
    Foreign("torch_optimizer", "LARS", "lars", "lars"),
    Foreign(
        "torch_optimizer", "RAdam", "radam", "radam", _has("buffer"),
        implied={"decoupled_weight_decay": True}, unused=("buffer",),
    ),
    Foreign(
        "prodigyopt", "Prodigy", "prodigy", "prodigy", _has("d0"),
        lacking={"slice_p": 1}, implied={"slice_p": 1}, unused=("d_denom", "d_hat"), state=states.from_prodigyopt,
    ),
    Foreign(
        "schedulefree", "AdamWScheduleFree", "adamw_schedule_free", "adamw_schedule_free", _has("weight_sum"),
        state=states.from_schedulefree,
    ),
)  # fmt: skip


def by_class(library: str, name: str) -> Foreign | None:
    return next((entry for entry in TABLE if entry.library == library and re.fullmatch(entry.classes, name)), None)


def by_trainer_name(name: str) -> Foreign | None:
    plain = re.sub(r"^paged_|_(8|32)bit$", "", name)
    return next((entry for entry in TABLE if entry.in_trainer and re.fullmatch(entry.in_trainer, plain)), None)


def by_checkpoint(rule: str, group: Group, state: State) -> Foreign | None:
    """The first that has the state of `rule`, and that may have saved this."""
    return next(
        (entry for entry in TABLE if entry.rule == rule and entry.saved_by_it and entry.saved_by_it(group, state)), None
    )

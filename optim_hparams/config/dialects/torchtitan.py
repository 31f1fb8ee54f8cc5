"""torchtitan's `optimizer`, `lr_scheduler` and `training` sections, with the defaults of its release 0.2."""

from __future__ import annotations

from typing import Any

from ..._errors import fold, unknown
from .view import View, norm_clip, refusal

_OPTIMIZER = {"lr": 8e-4, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1}
_OPTIMIZER_KEYS = ("name", "implementation", "fused", "early_step_in_backward", *_OPTIMIZER)
_SHAPES = ("linear", "sqrt", "cosine")
_SCHEDULE_KEYS = ("warmup_steps", "decay_ratio", "decay_type", "min_lr_factor", "lr_min", "total_steps")


def _is_of_a_later_release(view: View) -> bool:
    return any(
        view.has(*path) for path in (("optimizer", "param_groups"), ("optimizer", "optimizers"), ("optim", "optimizer"))
    )


def detect(view: View) -> bool:
    def holds_only(section: str, keys: tuple[str, ...]) -> bool:
        node = view.node.find(section)
        return node is not None and bool(node.children) and set(map(fold, node.children)) <= set(map(fold, keys))

    if _is_of_a_later_release(view) and view.has("training", "steps"):
        return True
    if not holds_only("optimizer", _OPTIMIZER_KEYS) or not view.has("training"):
        return False
    if view.has("scheduler") or view.has("max_duration"):  # llm-foundry's keys
        return False
    return holds_only("lr_scheduler", _SCHEDULE_KEYS) or (view.has("job") and view.has("training", "steps"))


def read(view: View) -> dict[str, Any]:
    if _is_of_a_later_release(view):
        raise view.node.error(
            "this is what torchtitan 0.3 or later saves, with an optimizer for each pattern of names. Only the files "
            "of its release 0.2 are read: write these settings as a recipe"
        )
    view.note_if_set("optimizer.early_step_in_backward")
    named_at = view.get("optimizer", "name") or view.node.holding("AdamW")
    settings: dict[str, Any] = {key: view.get("optimizer", key) or default for key, default in _OPTIMIZER.items()}
    settings["betas"] = [settings.pop("beta1"), settings.pop("beta2")]
    total = view.read(int, "training", "steps", default=10_000)
    return {
        "optimizer": view.optimizer(named_at.read(str, "optimizer", "name"), named_at, settings),
        "clip": norm_clip(view.get("training", "max_norm") or (None if view.has("clip") else view.node.holding(1.0))),
        "scheduler": _schedule(view, total),
        "max_duration": total,
    }


def _schedule(view: View, run_length: int) -> Any:
    """torchtitan's warm-up begins above 0 and peaks one step early. Its decay takes whatever the warm-up leaves."""
    total = view.read(int, "lr_scheduler", "total_steps", default=run_length)
    older = view.read(int, "training", "warmup_steps", default=200)
    warmup = min(view.read(int, "lr_scheduler", "warmup_steps", default=older), total)
    ratio = view.read(float, "lr_scheduler", "decay_ratio")
    shape = view.get("lr_scheduler", "decay_type") or view.node.holding("linear")
    if fold(given := shape.read(str, "lr_scheduler", "decay_type")) not in _SHAPES:
        return refusal(shape, unknown("decay_type", given, _SHAPES))
    settings = {
        "t_warmup": max(warmup - 1, 0),
        "alpha_warmup": 1 / max(warmup, 1),
        "t_decay": total - warmup if ratio is None else min(round(total * ratio), total - warmup),
        "alpha_f": view.get("lr_scheduler", "min_lr_factor") or view.get("lr_scheduler", "lr_min") or 0.0,
        "shape": shape,
    }
    return {"wsd": settings if total == run_length else {**settings, "t_max": total}}

"""transformers' schedules, each as the one of ours that gives the same lr at every step."""

from __future__ import annotations

from typing import Any

from ..._errors import Place
from ..node import Node
from ..yaml_io import parse
from .view import View, refusal

_WSD_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}
_KINDS = (
    "linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup",
    "inverse_sqrt", "warmup_stable_decay", "reduce_lr_on_plateau",
)  # fmt: skip


class _UnsupportedError(Exception):
    pass


class _Arguments:
    """`lr_scheduler_kwargs`, which may be a mapping or JSON text."""

    def __init__(self, view: View) -> None:
        node = view.get("lr_scheduler_kwargs") or Node({})
        if isinstance(node.value, str) and not node.problem:
            node = parse(node.value, node.place or Place("lr_scheduler_kwargs"), count_lines=False)
        if node.problem or not isinstance(node.value, dict | None):
            raise node.error(node.problem or "expected `key: value` pairs", "lr_scheduler_kwargs")
        self.left = {key: child for key, child in node.children.items() if child.value is not None}

    def take(self, key: str, default: Any, kind: Any = float) -> Any:
        return self.left.pop(key).read(kind, "lr_scheduler_kwargs", key) if key in self.left else default

    def require(self, key: str, value: Any) -> None:
        if self.take(key, value, type(value)) != value:
            raise _UnsupportedError(f"is read only with {key} {value}")


def read_schedule(view: View, is_axolotl: bool, peak: float, total: int | None) -> Node | None:
    if view.has("scheduler") and (native := view.native_schedule()) is not None:
        return native
    key = "lr_scheduler" if is_axolotl else "lr_scheduler_type"
    named_at = view.get_or("cosine" if is_axolotl else "linear", key)
    kind, arguments = named_at.read(str, key).lower(), _Arguments(view)
    has_warmup = kind not in ("constant", "reduce_lr_on_plateau")
    warmup = {} if not has_warmup else _axolotl_warmup(view, total) if is_axolotl else _warmup(view)
    try:
        name, settings = _converted(kind, arguments, warmup, peak, total)
    except _UnsupportedError as error:
        return refusal(named_at, f"the schedule {kind} {error}. Pass --scheduler NAME for one of ours", {kind: warmup})
    if is_axolotl and kind == "cosine":
        settings["alpha_f"] = view.get("cosine_min_lr_ratio") or 0.0
    view.not_carried.extend(f"lr_scheduler_kwargs.{left}" for left in arguments.left)
    return named_at.holding({name: {**warmup, **settings}})


def _warmup(view: View) -> dict[str, Any]:
    """Since transformers 5, a `warmup_steps` below 1 is a share of the run."""
    steps, ratio = view.read(float, "warmup_steps", default=0), view.read(float, "warmup_ratio", default=0)
    if steps and ratio:
        view.not_carried.append("warmup_ratio gives way to warmup_steps, as in transformers 4; in 5.0 it wins")
    if steps >= 1 or not (steps or ratio):
        return {"t_warmup": int(steps)}
    return {"t_warmup": f"{steps or ratio!r}dur", "round_warmup_up": True}


def _axolotl_warmup(view: View, total: int | None) -> dict[str, Any]:
    steps, ratio = view.read(int, "warmup_steps"), view.read(float, "warmup_ratio")
    if steps is None and total is not None:
        steps = min(int(0.03 * total), 100) if ratio is None else int(ratio * total)
    if steps is not None:
        return {"t_warmup": 2 if steps == 1 else steps}
    if ratio is None:
        view.not_carried.append(
            "warmup_steps is absent, so the warm-up is 3% of the run; Axolotl stops it at 100 steps"
        )
    return {"t_warmup": f"{0.03 if ratio is None else ratio!r}dur"}


def _converted(
    kind: str, arguments: _Arguments, warmup: dict[str, Any], peak: float, total: int | None
) -> tuple[str, dict[str, Any]]:
    take, steps = arguments.take, warmup.get("t_warmup")
    if kind in ("linear", "constant", "constant_with_warmup"):
        return "linear_decay" if kind == "linear" else "constant_with_warmup", {}
    if kind in ("cosine", "cosine_with_min_lr"):
        arguments.require("num_cycles", 0.5)
        return "cosine_decay", {
            "alpha_f": 0.0 if kind == "cosine" else take("min_lr_rate", take("min_lr", 0) / (peak or 1))
        }
    if kind == "cosine_with_restarts":
        if (cycles := take("num_cycles", 1)) == 1:
            return "cosine_decay", {}
        if total is None or not isinstance(steps, int) or cycles <= 0:
            raise _UnsupportedError("is read with several cycles only if max_steps and warmup_steps are whole numbers")
        return "cosine_warmrestart", {"t_0": f"{(total - steps) / cycles!r}ba"}
    if kind == "polynomial":
        return "polynomial", {"power": take("power", 1.0), "alpha_f": take("lr_end", 1e-7) / (peak or 1)}
    if kind == "inverse_sqrt":
        return "inv_sqrt", {"t_scale": take("timescale", None if steps else 10_000, int)}
    if kind == "warmup_stable_decay":
        return "wsd", _warmup_stable_decay(arguments, steps)
    if kind == "reduce_lr_on_plateau":
        arguments.require("threshold_mode", "rel")
        given: dict[str, Any] = {
            key: arguments.left.pop(key)
            for key in ("mode", "factor", "patience", "threshold", "cooldown")
            if key in arguments.left
        }
        return "plateau", {**given, "alpha_f": take("min_lr", 0) / (peak or 1)}
    raise _UnsupportedError(f"is not among those that are read here: {', '.join(_KINDS)}")


def _warmup_stable_decay(arguments: _Arguments, warmup: Any) -> dict[str, Any]:
    arguments.require("warmup_type", "linear")
    arguments.require("num_cycles", 0.5)
    decay, stable = arguments.take("num_decay_steps", None, int), arguments.take("num_stable_steps", None, int)
    floor, shape = arguments.take("min_lr_ratio", 0.0), _WSD_SHAPES.get(arguments.take("decay_type", "cosine", str))
    if decay is None or shape is None or (stable is not None and not isinstance(warmup, int)):
        raise _UnsupportedError("needs num_decay_steps, a known decay_type, and with num_stable_steps a whole warm-up")
    end = {} if stable is None else {"t_max": warmup + stable + decay}
    return {"t_decay": decay, "shape": shape, "alpha_f": floor, "alpha_warmup": floor, **end}

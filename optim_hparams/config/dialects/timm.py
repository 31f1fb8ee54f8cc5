"""The `args.yaml` that timm's training script reads and saves, with that script's defaults."""

from __future__ import annotations

from typing import Any

from ..node import Node
from .view import View, norm_clip, refusal

# Each of timm's names, as one of our optimizers with its settings.
_LAMB = {"debias": True, "clamp_value": "inf", "always_adapt": False}
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("sgd", {"nesterov": True}),
    "nesterov": ("sgd", {"nesterov": True}),
    "momentum": ("sgd", {}),
    "adam": ("adam", {}),
    "adamw": ("adamw", {}),
    "adamwlegacy": ("adamw", {}),
    "cadamw": ("adamw", {"cautious": True}),
    "radam": ("radam", {"decoupled_weight_decay": False}),
    "lion": ("lion", {}),
    "rmsprop": ("rmsprop", {"alpha": 0.9}),
    "rmsproptf": ("rmsprop_tf", {"alpha": 0.9}),
    "lamb": ("lamb", _LAMB),
    "lambc": ("lamb", {**_LAMB, "trust_clip": True}),
}
_MOST_DROPS = 10_000
_CLIP_TYPES = {"norm": "norm", "value": "value", "agc": "adaptive"}
_SCHEDULES = ("cosine", "poly", "step", "multistep", "plateau", "constant", "none")
# Its file lists every argument. These are settings of schedules other than the chosen one, or of features that are off.
_MAY_BE_IDLE = (
    "decay_epochs", "decay_milestones", "decay_rate", "patience_epochs", "min_lr", "warmup_lr", "warmup_epochs",
    "lr_noise_pct", "lr_noise_std", "lr_cycle_mul", "lr_cycle_decay", "lr_cycle_limit", "lr_k_decay", "lr_base",
    "lr_base_size", "lr_base_scale", "model_ema_decay", "clip_mode", "momentum", "cooldown_epochs", "lr_decay_fn",
)  # fmt: skip


def detect(view: View) -> bool:
    named = view.node.find("opt")
    return named is not None and isinstance(named.value, str) and view.has("sched") and not view.has("optimizer")


def is_certain(view: View) -> bool:
    """Scripts that are built on timm, such as DeiT's, have its keys with other defaults."""
    return not view.unread_at_the_top()


def read(view: View) -> dict[str, Any]:
    for key in _MAY_BE_IDLE:
        view.mark_read(key)
    view.note_if_set("opt_kwargs", "layer_decay_min_scale", "layer_decay_no_opt_scale", "model_ema_warmup")
    problem = "timm computes it from lr_base and the global batch size, which the file does not hold"
    lr = view.get("lr") or view.node.holding("").left_open(problem)
    peak = view.lr_override or (1.0 if lr.problem else lr.read(float, "lr"))
    optimizer = _optimizer(view, lr)
    schedule, epochs = _schedule(view, peak or 1.0)
    exempt = [] if view.has("param_groups", "no_decay") else ["1d", "marked"]
    groups = {"no_decay": exempt, "layer_decay": view.get("layer_decay")}
    return {
        "optimizer": optimizer,
        "param_groups": groups,
        "clip": _clip(view, is_lamb="lamb" in optimizer.children),
        "scheduler": schedule,
        "max_duration": f"{epochs}ep",
    }


def _optimizer(view: View, lr: Node) -> Node:
    named_at = view.optimizer_name_or("SGD", "opt")
    given = named_at.read(str, "opt").lower()
    name, implied = _OPTIMIZERS.get(given, (given, {}))
    settings = {"lr": lr, "weight_decay": view.get_or(2e-5, "weight_decay"), **implied}
    if view.read(bool, "model_ema"):
        settings["ema_decay"] = view.get("model_ema_decay") or 0.9998
    if given not in _OPTIMIZERS:
        problem = f"timm's {given} is not among those that are read here: {', '.join(_OPTIMIZERS)}"
        return refusal(named_at, f"{problem}. Pass --optimizer NAME for one of ours", {given: settings})
    offered = {"momentum": view.get("momentum") or 0.9, "eps": view.get("opt_eps"), "betas": view.get("opt_betas")}
    fields = view.catalog.fields("optimizer", name)
    settings |= {field: value for field, value in offered.items() if field in fields and value is not None}
    return named_at.holding({name: settings})


def _clip(view: View, is_lamb: bool) -> Node | None:
    """timm's LAMB clips the global norm at 1 by itself, after any other clipping."""
    mode, threshold = view.read(str, "clip_mode", default="norm"), view.get("clip_grad")
    if norm_clip(threshold) is None or threshold is None:
        return norm_clip(view.node.holding(1.0)) if is_lamb and not view.has("clip") else None
    if is_lamb and mode == "norm":
        return norm_clip(threshold.holding(min(threshold.read(float, "clip_grad"), 1.0)))
    if is_lamb:
        view.not_carried.append("opt lamb also clips the global norm at 1, beside clip_grad")
    if mode == "agc":
        view.not_carried.append("clip_mode agc leaves out the head there: pass --clip.exclude with its name")
    return norm_clip(threshold, _CLIP_TYPES.get(mode, mode))


def _schedule(view: View, peak: float) -> tuple[Any, int]:
    """The section, and the run's length in epochs."""
    named_at, number = view.get("sched") or view.node.holding("cosine"), view.read
    kind, epochs = named_at.read(str, "sched").lower(), view.get_or(300, "epochs").read(int, *view.path, "epochs")
    warmup = view.get_or(5, "warmup_epochs").read(int, *view.path, "warmup_epochs")
    rate = number(float, "decay_rate", default=0.1)
    is_prefix = number(bool, "warmup_prefix", default=False)
    each_update = number(bool, "sched_on_updates", default=False)
    delay = warmup if is_prefix else 0
    length, floor = epochs + delay, number(float, "min_lr", default=0.0) / peak
    shared = {"t_warmup": f"{warmup}ep", "alpha_warmup": number(float, "warmup_lr", default=1e-5) / peak}
    shared["t_hold"] = "0ba" if each_update else "1ep"

    def refused(why: str) -> tuple[Node, int]:
        return refusal(named_at, f"timm's schedule {kind} {why}. Pass --scheduler NAME for one of ours"), length

    if kind in ("cosine", "poly"):
        if number(int, "lr_cycle_limit", default=1) != 1 or number(float, "lr_k_decay", default=1.0) != 1:
            return refused("is read only with lr_cycle_limit 1 and lr_k_decay 1")
        name, specific = ("cosine_decay", {}) if kind == "cosine" else ("polynomial", {"power": rate})
        settings = {**shared, **specific, "t_max": f"{length}ep", "alpha_f": floor, "from_step_0": not is_prefix}
        return {name: settings}, length + number(int, "cooldown_epochs", default=0)
    if kind in ("step", "multistep"):
        if kind == "step":
            period = number(float, "decay_epochs", default=90)
            if period <= 0 or epochs > _MOST_DROPS * period:
                return refused(f"needs a decay_epochs above 0 that gives at most {_MOST_DROPS:,} drops")
            drops = [period * n for n in range(1, int(epochs / period) + 1)]
        else:  # timm drops one epoch, or one update, before each milestone
            milestones = number(list[float], "decay_milestones", default=[90, 180, 270])
            drops = [max(epoch if each_update else epoch - 1, 0) for epoch in milestones]
            if each_update:
                view.not_carried.append("decay_milestones take effect one update later than in timm")
        times = [f"{drop + delay:g}ep" for drop in drops]
        return {"multistep": {**shared, "milestones": times, "gamma": rate}}, length
    if kind == "plateau":
        mode = "min" if "loss" in number(str, "eval_metric", default="top1") else "max"
        specific = {
            "mode": mode,
            "factor": rate,
            "patience": number(int, "patience_epochs", default=10),
            "alpha_f": floor,
        }
        return {"plateau": {**shared, **specific}}, length
    if kind in ("constant", "none"):
        return {"constant_with_warmup": shared} if kind == "constant" else None, length
    return refused(f"is not among those that are read here: {', '.join(_SCHEDULES)}")

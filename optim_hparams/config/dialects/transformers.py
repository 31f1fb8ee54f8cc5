"""The flat keys of transformers' `TrainingArguments`, as TRL's, LLaMA-Factory's and Axolotl's files hold them."""

from __future__ import annotations

import re
from typing import Any

from ..node import Node
from .transformers_schedules import read_schedule
from .view import View, norm_clip, refusal

_TELLTALE = (
    "lr_scheduler_type", "num_train_epochs", "per_device_train_batch_size", "model_name_or_path", "adam_beta1",
    "adam_beta2", "adam_epsilon",
)  # fmt: skip
_LEFT_BEHIND = ("optim_target_modules", "use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon")
_ADAMW = r"adamw(_hf|_torch(_fused|_xla|_npu_fused)?|_apex_fused|_bnb)?"
_FAMILIES = {"adamw": _ADAMW, "adafactor_hf": "adafactor", "rmsprop": "rmsprop(_bnb)?"}
_FAMILIES |= {name: name for name in ("ademamix", "lion", "sgd", "adagrad")}


def _is_axolotl(view: View) -> bool:
    return view.has("base_model") and not view.has("lr_scheduler_type") and not view.has("optim")


def detect(view: View) -> bool:
    optimizer = view.node.find("optimizer")
    if _is_axolotl(view) and view.has("learning_rate"):
        return optimizer is None or not isinstance(optimizer.value, dict)
    names_optimizer = view.has("optim") and view.has("learning_rate") and not view.has("optim_conf")
    return optimizer is None and not view.has("optimizers") and (names_optimizer or any(map(view.has, _TELLTALE)))


def read(view: View) -> dict[str, Any]:
    is_axolotl = _is_axolotl(view)
    view.note_if_set(*_LEFT_BEHIND)
    lr = view.get("learning_rate")
    if lr is None and view.lr_override is None:
        view.not_carried.append("learning_rate is absent, so it is Trainer's 5e-05; TRL's trainers have lower defaults")
    optimizer, kernel = _optimizer(view, "optimizer" if is_axolotl else "optim", lr or view.node.holding(5e-5))

    steps = view.read(int, "max_steps", default=-1)
    usual = None if view.has("max_duration") else 1.0 if is_axolotl else 3.0
    epochs = view.read(float, "num_epochs" if is_axolotl else "num_train_epochs", default=usual)
    peak = view.lr_override or (5e-5 if lr is None else lr.read(float, "learning_rate"))
    return {
        "optimizer": optimizer,
        "param_groups": None if view.has("param_groups", "no_decay") else {"no_decay": ["transformers"]},
        "clip": norm_clip(view.get("max_grad_norm") or (None if view.has("clip") else view.node.holding(1.0))),
        "scheduler": read_schedule(view, is_axolotl, peak, steps if steps > 0 else None),
        "max_duration": steps if steps > 0 else None if epochs is None else f"{epochs!r}ep",
        "kernel": kernel,
    }


def _optimizer(view: View, key: str, lr: Node) -> tuple[Node, dict[str, str] | None]:
    named_at = view.get(key) or view.node.holding("adamw_torch")
    given = named_at.read(str, key).lower()
    plain = re.sub(r"^paged_|_(8|32)bit$", "", given)
    name = next((name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, plain)), None)
    settings: dict[str, Any] = {"lr": lr, "weight_decay": view.get("weight_decay") or 0.0}
    if name in ("adamw", "ademamix", "lion", None):
        settings["betas"] = [view.get("adam_beta1") or 0.9, view.get("adam_beta2") or 0.999]
    if name in ("adamw", "ademamix", None):
        settings["eps"] = view.get("adam_epsilon") or 1e-8
    for unused in ("adam_beta1", "adam_beta2", "adam_epsilon"):  # Trainer has them whatever the optimizer
        view.mark_read(unused)
    if given == "muon":
        problem = (
            "muon there steps the hidden matrices, and AdamW the rest. Write adamw_torch here, with its own "
            "learning_rate, and add "
            "`param_groups: {rules: {hidden: {kind: hidden_matrix, optimizer: {muon: {lr: ...}}}}}`"
        )
        return refusal(named_at, problem, {given: settings}), None
    if name is None:
        problem = (
            f"{given} is not among Trainer's optimizers that are read here: adamw (8-bit and paged too), adafactor, "
            "ademamix, lion, sgd, adagrad and rmsprop. Pass --optimizer NAME for one of ours"
        )
        return refusal(named_at, problem, {given: settings}), None

    extra = _optim_args(view)
    if name == "ademamix":
        settings["betas"].append(extra.pop("beta3", view.get("adam_beta3") or 0.9999))
    accepted = {"ademamix": ("alpha", "t_alpha", "t_beta3"), "sgd": ("momentum", "dampening", "nesterov")}
    settings |= {field: extra.pop(field) for field in accepted.get(name, ()) if field in extra}
    view.not_carried.extend(f"optim_args.{field}" for field in extra)
    has_own_dtype = view.has("kernel", "state_dtype")
    is_8bit = given.endswith("8bit")
    if is_8bit or given.startswith("paged"):
        dtype = "our own 8-bit state" if is_8bit else "fp32 state"
        state = "with kernel.state_dtype" if has_own_dtype else f"with {dtype}"
        view.not_carried.append(f"{key} {given} becomes our {name} {state}, which is never paged out of the GPU")
    return named_at.holding({name: settings}), {"state_dtype": "8bit"} if is_8bit and not has_own_dtype else None


def _optim_args(view: View) -> dict[str, Any]:
    """`a=1, b=2`; Axolotl also takes a mapping."""
    node = view.get("optim_args")
    if node is None or isinstance(node.value, dict):
        return view.settings("optim_args")
    pairs = (item.partition("=") for item in node.read(str, "optim_args").replace(" ", "").split(",") if item)
    return {name: node.holding(value) for name, _, value in pairs}

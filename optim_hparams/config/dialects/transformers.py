"""The flat keys of transformers' `TrainingArguments`, as TRL's, LLaMA-Factory's and Axolotl's files hold them."""

from __future__ import annotations

import re
from typing import Any

from ...foreign.table import by_trainer_name
from ..node import Node
from .transformers_schedules import read_schedule
from .view import View, norm_clip, refusal, storage_for

_TELLTALE = (
    "lr_scheduler_type", "num_train_epochs", "per_device_train_batch_size", "model_name_or_path", "adam_beta1",
    "adam_beta2", "adam_epsilon",
)  # fmt: skip
# The keys of TrainingArguments, LLaMA-Factory and Axolotl that change the optimization without saying so in words.
_LEFT_BEHIND = (
    "optim_target_modules", "use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon", "use_llama_pro",
    "freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules", "jagged_restart_steps",
    "jagged_restart_warmup_steps", "jagged_restart_anneal_steps", "relora", "relora_steps", "relora_prune_ratio",
    "dion_momentum", "dion_rank_fraction", "unfrozen_parameters", "lisa_n_layers", "adam_epsilon2",
)  # fmt: skip
# What `optim_args` may hold for each optimizer.
_OPTIM_ARGS = {
    "ademamix": ("alpha", "t_alpha", "t_beta3", "eps"),
    "sgd": ("momentum", "dampening", "nesterov"),
    "rmsprop": ("momentum", "alpha", "eps", "centered"),
    "adagrad": ("lr_decay", "eps"),
}
_OF_TRAINING_ARGUMENTS = re.compile(
    r"(per_device|gradient|logging|save|eval|dataloader|ddp|fsdp|hub|do|bf16|fp16|torch|warmup|adam|lr_scheduler)(_\w+)?"
    r"|output_dir|seed|report_to|run_name|deepspeed|tf32|use_cpu|disable_tqdm|load_best_model_at_end|push_to_hub"
)


def _is_axolotl(view: View) -> bool:
    return view.has("base_model") and not view.has("lr_scheduler_type") and not view.has("optim")


def detect(view: View) -> bool:
    optimizer = view.node.find("optimizer")
    if _is_axolotl(view) and view.has("learning_rate"):
        return optimizer is None or not isinstance(optimizer.value, dict)
    names_optimizer = view.has("optim") and view.has("learning_rate") and not view.has("optim_conf")
    return optimizer is None and not view.has("optimizers") and (names_optimizer or any(map(view.has, _TELLTALE)))


def is_certain(view: View) -> bool:
    """Other tools, such as ms-swift, have the same keys with other defaults. They also have keys of their own."""
    is_named = _is_axolotl(view) or view.has("model_name_or_path")
    return is_named or all(map(_OF_TRAINING_ARGUMENTS.fullmatch, view.unread_at_the_top()))


def read(view: View) -> dict[str, Any]:
    is_axolotl = _is_axolotl(view)
    view.note_if_set(*_LEFT_BEHIND)
    lr = view.get("learning_rate")
    if lr is None and view.lr_override is None:
        view.not_carried.append("learning_rate is absent, so it is Trainer's 5e-05; TRL's trainers have lower defaults")
    optimizer, kernel, rules = _optimizer(view, "optimizer" if is_axolotl else "optim", lr or view.node.holding(5e-5))

    steps = view.read(int, "max_steps", default=-1)
    key, usual = ("num_epochs", 1.0) if is_axolotl else ("num_train_epochs", 3.0)
    has_other_length = steps > 0 or view.has("max_duration")
    epochs = view.read(float, key) if has_other_length else view.get_or(usual, key).read(float, *view.path, key)
    no_decay = None if view.has("param_groups", "no_decay") else ["transformers"]
    peak = view.lr_override or (5e-5 if lr is None else lr.read(float, "learning_rate"))
    return {
        "optimizer": optimizer,
        "param_groups": {key: value for key, value in (("no_decay", no_decay), ("rules", rules)) if value} or None,
        "clip": norm_clip(view.get("max_grad_norm") if view.has("clip") else view.get_or(1.0, "max_grad_norm")),
        "scheduler": read_schedule(view, is_axolotl, peak, steps if steps > 0 else None),
        "max_duration": steps if steps > 0 else None if epochs is None else f"{epochs!r}ep",
        "kernel": kernel,
    }


def _optimizer(view: View, key: str, lr: Node) -> tuple[Node, dict[str, str] | None, dict[str, Any] | None]:
    """The `optimizer` and `kernel` sections, and any group rules."""
    named_at = view.get_or("adamw_torch", key)
    given = named_at.read(str, key).lower()
    foreign = by_trainer_name(given)
    name = foreign.key if foreign else given if given == "adagrad" else None  # which has no kernel
    settings: dict[str, Any] = {"lr": lr, "weight_decay": view.get_or(0.0, "weight_decay")}
    if name in ("adamw", "ademamix", "lion", None):
        settings["betas"] = [view.get_or(0.9, "adam_beta1"), view.get_or(0.999, "adam_beta2")]
    if name in ("adamw", "ademamix", None):
        settings["eps"] = view.get_or(1e-8, "adam_epsilon")
    for unused in ("adam_beta1", "adam_beta2", "adam_epsilon"):  # Trainer has them whatever the optimizer
        view.mark_read(unused)
    if given == "muon":
        problem = (
            "muon there steps the hidden matrices, and AdamW the rest. Write adamw_torch here, with its own "
            "learning_rate, and add "
            "`param_groups: {rules: {hidden: {kind: hidden_matrix, optimizer: {muon: {lr: ...}}}}}`"
        )
        return refusal(named_at, problem, {given: settings}), None, None
    if name is None:
        problem = (
            f"{given} is not among Trainer's optimizers that are read here: adamw (8-bit and paged too), adafactor, "
            "ademamix, lion, sgd, adagrad and rmsprop. Pass --optimizer NAME for one of ours"
        )
        return refusal(named_at, problem, {given: settings}), None, None

    extra = _optim_args(view)
    if name == "ademamix":  # `adam_beta3` is not among them: Axolotl has it for other optimizers
        settings["betas"] = [
            extra.pop(f"beta{n}", default) for n, default in enumerate([*settings["betas"], 0.9999], 1)
        ]
    settings |= {field: extra.pop(field) for field in _OPTIM_ARGS.get(name, ()) if field in extra}
    for switch in settings.keys() & {"nesterov", "centered"}:
        settings[switch] = settings[switch].holding(str(settings[switch].value).lower() in ("true", "1", "yes"))
    view.not_carried.extend(f"optim_args.{field}" for field in extra)

    is_8bit = given.endswith("8bit")
    kernel = storage_for(view, f"{key} {given}", name, is_8bit, given.startswith("paged"))
    # Trainer has bitsandbytes keep the state of embeddings in 32 bits.
    has_exemption = kernel is not None and foreign is not None and foreign.library == "bitsandbytes"
    rules = {"fp32_embeddings": {"type": "Embedding", "optional": True, "state_dtype": "fp32"}}
    return named_at.holding({name: settings}), kernel, rules if has_exemption else None


def _optim_args(view: View) -> dict[str, Any]:
    """`a=1, b=2`; Axolotl also takes a mapping."""
    node = view.get("optim_args")
    if node is None or isinstance(node.value, dict):
        return view.settings("optim_args")
    pairs = (item.partition("=") for item in node.read(str, "optim_args").replace(" ", "").split(",") if item)
    return {name: node.holding(value) for name, _, value in pairs}

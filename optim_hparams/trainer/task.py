"""What to train: a model, data and a loss. This is the one place where a file names code."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._errors import ConfigError, brief, unknown


@dataclass
class Task:
    """What a task function returns.

    Attributes:
        model: It is called with a batch's inputs.
        train_data: A sized dataset of `(input, target)` pairs.
        loss: From the model's output and the targets to the batch's mean loss.
        held_out_data: Likewise, evaluated at the end. Accuracy is reported where the outputs are class scores.
        tokens_per_sample: For times in `tok`.
    """

    model: nn.Module
    train_data: Any
    loss: Callable[[Any, Any], Tensor]
    held_out_data: Any = None
    tokens_per_sample: int | None = None


def require_extra(*modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ConfigError(f"this needs {' and '.join(missing)}: install the `train` extra, `pip install '.[train]'`")


def call_named(name: str, arguments: Mapping[str, Any]) -> Any:
    """Import and call `package.module:function`. The working directory is searched too."""
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise ConfigError(f"expected package.module:function, got {brief(name)}")
    module_name, function_name = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(f"cannot import {module_name}: {error}") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise ConfigError(unknown(f"function of {module_name}", function_name, defined))
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"cannot call {name}: {error}") from None
    return function(**arguments)


def load_task(name: str, arguments: Mapping[str, Any]) -> Task:
    task = call_named(name, arguments)
    if isinstance(task, tuple) and len(task) in (3, 4):
        task = Task(*task)
    if not isinstance(task, Task) or not isinstance(task.model, nn.Module) or not callable(task.loss):
        raise ConfigError(f"{name} must return an optim_hparams.trainer.Task, or (model, train_data, loss)")
    if not (hasattr(task.train_data, "__getitem__") and hasattr(task.train_data, "__len__") and len(task.train_data)):
        raise ConfigError(f"{name}: train_data must be a dataset with a length above 0, not a loader")
    return task

"""Telling biases, norms and embeddings from other parameters, by the module that owns them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from torch import Tensor, nn

from .._torch import ConvBase, NormBase, parameter_table
from .inventory import Alias, Entry, Inventory, class_names, join

NO_DECAY_KINDS = ("bias", "norm", "embedding", "1d", "marked")
OTHER_TOOLS_KINDS = ("transformers", "super_gradients")  # exactly what those tools exempt

_TORCH_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_SUPER_GRADIENTS_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm)
_TRANSFORMERS_NAMES = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_MATRIX_LAYERS = (nn.Linear, nn.Bilinear, ConvBase, nn.MultiheadAttention)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

_ENDS_IN_NORM = re.compile(r"Norm(alization)?(\d[dD])?$")
_STATISTICS = {"rsqrt", "sqrt", "var", "std", "norm", "normalize", "layer_norm", "rms_norm", "group_norm", "batch_norm"}
_EPSILONS = ("eps", "epsilon", "variance_epsilon")
_MOST_DECORATORS = 4
# PEFT's, such as lora_embedding_A.default
_ADAPTS_AN_EMBEDDING = re.compile(r"(^|\.)(\w*_embedding_[AB]|trainable_tokens_delta)\.[^.]+$")
_LEARNED_TABLE = re.compile(r"token|emb|prompt|(^|_)pos(ition(al|s)?)?(_|$)")  # such as cls_token or pos_embed


def is_vector(param: Tensor) -> bool:
    """Also when it is shaped for broadcasting, such as (1, C, 1, 1)."""
    return sum(size > 1 for size in param.shape) <= 1


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, _TORCH_NORMS):
        return True
    if isinstance(module, _MATRIX_LAYERS + _EMBEDDINGS):
        return False
    names = class_names(module)
    if any(map(_ENDS_IN_NORM.search, names)):
        return True
    # A home-made norm may be called anything, but it holds only vectors and divides by a statistic.
    if not all(map(is_vector, module.parameters())):
        return False
    calls = _names_in(type(module).forward, _MOST_DECORATORS)
    is_named_so = any("Norm" in name for name in names)
    return is_named_so or not _STATISTICS.isdisjoint(calls) or any(hasattr(module, name) for name in _EPSILONS)


def _names_in(function: object, depth: int) -> set[str]:
    """The names that a function's code uses, and the code of any function that it decorates."""
    if depth < 0 or not inspect.isfunction(function := inspect.unwrap(function)):  # type: ignore[arg-type]
        return set()
    inner = (value for value in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(value))
    return set(function.__code__.co_names).union(*(_names_in(wrapped, depth - 1) for wrapped in inner))


def once_per_module(test: Callable[[nn.Module], bool]) -> Callable[[nn.Module], bool]:
    """`test`, cached by the module's identity, since a module need not be hashable."""
    known: dict[int, bool] = {}
    return lambda module: known[id(module)] if id(module) in known else known.setdefault(id(module), test(module))


def is_embedding(alias: Alias) -> bool:
    return isinstance(alias.owner, _EMBEDDINGS) or _ADAPTS_AN_EMBEDDING.search(alias.name) is not None


def is_table(alias: Alias) -> bool:
    """An embedding, or a bare parameter that serves as one, such as a class token."""
    return is_embedding(alias) or (not is_matrix_layer(alias.owner) and bool(_LEARNED_TABLE.search(alias.attribute)))


def is_matrix_layer(module: nn.Module) -> bool:
    """Linear, convolution or attention. `Conv1D` is the linear layer of transformers' GPT-2."""
    return isinstance(module, _MATRIX_LAYERS) or "Conv1D" in class_names(module)


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, ConvBase)


def is_bias(alias: Alias, param: Tensor) -> bool:
    """Attention's `in_proj_bias` and an RNN's `bias_ih_l0` count; a table such as `position_bias` does not."""
    words = alias.attribute.split("_")
    if "bias" not in words or len(words) == 1 or is_vector(param):
        return "bias" in words
    # Stacked experts have a vector each, beside a stack of matrices such as `down_proj` or `down_proj_weight`.
    names = (alias.attribute.replace("bias", new).strip("_") for new in ("", "weight", "weights", "blocks"))
    weights = (parameter_table(alias.owner).get(name) for name in names)
    return any(weight is not None and weight.ndim > param.ndim and len(weight) == len(param) for weight in weights)


def globs_to_regex(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)) or "(?!)")


class Exemptions:
    """Which of the `no_decay` kinds a parameter falls under."""

    def __init__(self, inventory: Inventory, kinds: Iterable[str]) -> None:
        self._kinds = [kind for kind in (*NO_DECAY_KINDS, *OTHER_TOOLS_KINDS) if kind in kinds]
        declared = [
            join(path, name)
            for path, module in inventory.modules.items()
            if "marked" in self._kinds and callable(getattr(module, "no_weight_decay", None))
            for name in module.no_weight_decay()  # type: ignore[operator]
        ]
        self._is_norm = once_per_module(is_norm)  # it looks at all of a module's parameters
        self._declared = globs_to_regex([*declared, *(f"{name}.*" for name in declared)])

    def reason(self, entry: Entry) -> str | None:
        """The first kind that applies under any of the tensor's names."""
        return next((k for k in self._kinds if any(self._applies(k, a, entry.param) for a in entry.aliases)), None)

    def _applies(self, kind: str, alias: Alias, param: Tensor) -> bool:
        if kind == "bias":
            return is_bias(alias, param)
        if kind == "norm":
            return self._is_norm(alias.owner)
        if kind == "embedding":
            return is_table(alias)
        if kind == "transformers":
            return isinstance(alias.owner, nn.LayerNorm) or _TRANSFORMERS_NAMES.search(alias.name.lower()) is not None
        if kind == "super_gradients":
            return alias.attribute == "bias" or isinstance(alias.owner, _SUPER_GRADIENTS_NORMS)
        if kind == "1d":
            return param.ndim < 2
        return bool(getattr(param, "_no_weight_decay", False) or self._declared.match(alias.name))

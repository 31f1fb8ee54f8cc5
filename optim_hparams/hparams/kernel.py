"""The `kernel` section."""

from dataclasses import dataclass
from typing import Optional

from ..optim.options import OPTIONS, read_option
from .base import CheckedHparams
from .signature import option


@dataclass
class KernelHparams(CheckedHparams):
    """How the step is carried out."""

    backend: str = option("backend")
    rounding: str = option("rounding")
    state_dtype: str = option("state_dtype")
    nonfinite: str = option("nonfinite")
    max_skips: Optional[int] = option("max_skips")  # noqa: UP045
    offload: bool = option("offload")

    def __post_init__(self) -> None:
        for name, value in self._values().items():
            if OPTIONS[name].choices:
                setattr(self, name, read_option(name, value))
        super().__post_init__()
        self._require_at_least(1, "max_skips")

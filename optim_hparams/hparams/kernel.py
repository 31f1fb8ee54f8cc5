"""The `kernel` section."""

from dataclasses import dataclass
from typing import Optional

from ..optim.options import CHOICES, DEFAULTS, read_option
from .base import CheckedHparams, described


@dataclass
class KernelHparams(CheckedHparams):
    """How the step is carried out."""

    backend: str = described("auto, cpu, triton or torch. auto takes the device's kernel.", DEFAULTS["backend"])
    rounding: str = described("auto (stochastic), kahan or nearest, for bf16 and fp16 weights.", DEFAULTS["rounding"])
    state_dtype: str = described("auto, fp32, bf16 or 8bit. auto is fp32 for 16-bit weights.", DEFAULTS["state_dtype"])
    nonfinite: str = described("auto, skip, raise or propagate. auto skips when clipping.", DEFAULTS["nonfinite"])
    max_skips: Optional[int] = described("If set, raise after this many skipped steps in a row.", None)  # noqa: UP045
    offload: bool = described("Keep the state of GPU parameters in pinned host memory.", DEFAULTS["offload"])

    def __post_init__(self) -> None:
        for name in CHOICES:
            setattr(self, name, read_option(name, getattr(self, name)))
        super().__post_init__()
        self._require_at_least(1, "max_skips")

"""Our step in Axolotl. Its file needs one line: `plugins: [optim_hparams.integrations.axolotl.Plugin]`."""

from __future__ import annotations

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from torch import nn

from .._errors import ConfigError, under
from .._nested import map_leaves
from ..hparams import KernelHparams
from ..hparams.base import from_data
from ..hparams.clip import read_clip
from ..optim import FusedOptimizer
from ..optim.wrapped import unwrapped
from .transformers import RecipeMixin, hosted

__all__ = ["Plugin"]


class Sections(BaseModel):
    """The keys that the plugin adds to Axolotl's file."""

    param_groups: dict[str, Any] | None = None
    clip: float | dict[str, Any] | None = None
    kernel: dict[str, Any] | None = None


class _WithSections(RecipeMixin):
    _sections: dict[str, Any]

    def _adopted(self, optimizer: Any, model: nn.Module) -> Any:
        adopted = hosted.taken_over(optimizer, model, None)
        if self._sections:
            if not isinstance(adopted, FusedOptimizer):
                raise ConfigError(
                    f"{', '.join(self._sections)} cannot apply to {type(adopted).__name__}, which is not ours"
                )
            adopted = hosted.regrouped(adopted, model, self._sections)
        if hasattr(ours := unwrapped(adopted), "_hparams_keyword"):
            ours._hparams_keyword = None  # the file has no key for it
        return adopted

    def _fuse_clipping(self, ours: Any) -> None:
        if "clip" in self._sections:
            self._clips_in_step = True
        else:
            super()._fuse_clipping(ours)


class Plugin(BasePlugin):
    """Axolotl builds its trainer, groups and schedule as ever. Only the step and the clipping become ours."""

    def get_input_args(self) -> str:
        return f"{__name__}.Sections"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """The class is changed here, and not chosen in `get_trainer_cls`, so that Axolotl's own choice stands."""
        given = {name: cfg.get(name) for name in Sections.model_fields if cfg.get(name) is not None}
        sections = map_leaves(lambda leaf: leaf, given)  # as plain dicts, since Axolotl's give None for any key
        with under("kernel"):
            from_data(KernelHparams, sections.get("kernel"))
        with under("clip"):
            clip = read_clip(sections.get("clip"))
            if clip is not None and cfg.get("max_grad_norm"):
                raise ConfigError("the file also sets max_grad_norm: keep one of the two")
            if clip is not None and clip.scheduler:
                raise ConfigError("Axolotl's scheduler drives the run, so the threshold cannot have one", ["scheduler"])
        if sections and trainer.is_deepspeed_enabled:
            raise ConfigError(f"DeepSpeed steps flattened copies of the weights, so {', '.join(sections)} cannot work")
        trainer.__class__ = type(type(trainer).__name__, (_WithSections, type(trainer)), {})
        trainer._sections = sections
        trainer._set_up()

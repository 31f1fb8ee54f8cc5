"""The small reference trainer behind `optim-hparams train`."""

from .task import Task

__all__ = ["Task"]

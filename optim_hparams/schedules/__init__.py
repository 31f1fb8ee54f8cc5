"""From a step to a factor: time strings, shapes, and the scheduler that applies them."""

from .scheduler import Scheduler

__all__ = ["Scheduler"]

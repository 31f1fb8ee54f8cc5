"""From a model to a plan: which parameter gets which lr and decay, and why."""

from .plan import Memory, ParamPlan, Plan

__all__ = ["Memory", "ParamPlan", "Plan"]

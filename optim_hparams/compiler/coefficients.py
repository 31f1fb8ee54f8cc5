"""The host's part of a program: from a group's settings and the step to named numbers."""

from __future__ import annotations

from ..rules.rule import Coefficients, Group, Rule
from . import averaging, cautious, clipping, decay
from .program import Signature


def all_coefficients(rule: Rule, settings: Group, step: int) -> Coefficients:
    """The rule's own, and those of the pieces around it. The pieces' names hold a space, so that none can clash."""
    return {
        **rule.coefficients(settings, step),
        **({kept_name(name): float(settings[name]) for name in rule.kept} if rule.kept else {}),
        **clipping.coefficients(settings),
        **decay.coefficients(settings),
        **cautious.coefficients(settings),
        **averaging.coefficients(settings),
    }


def kept_name(name: str) -> str:
    """The name of the coefficient that brings one of `Rule.kept` to the rule."""
    return f"kept {name}"


def signature_of(coefficients: Coefficients) -> Signature:
    """The part of the coefficients that is compiled into a kernel."""
    return tuple([(name, value if type(value) is bool else None) for name, value in coefficients.items()])

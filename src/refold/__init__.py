"""Refold: a memory-first compiler for neural-network graphs."""

from refold.errors import BudgetError, Error
from refold.plan import Plan
from refold.settings import options

__all__ = ["BudgetError", "Error", "Plan", "options"]

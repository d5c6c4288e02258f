"""Refold: a memory-first compiler for neural-network graphs."""

from refold.errors import BudgetError, Error

__all__ = ["BudgetError", "Error"]

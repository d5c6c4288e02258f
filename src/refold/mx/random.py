"""`mx.random`: the generator of each random step's key, and the samplers of `mx.nd.random`."""

import numbers
from importlib import import_module
from random import Random
from typing import Any

from refold.mx.compat.exceptions import InvalidValue, MissingName
from refold.mx.context import Context

__all__ = ["seed"]

_generator = Random()


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Makes the random operators repeatable. All contexts share one generator."""
    if not isinstance(seed_state, numbers.Integral):
        raise InvalidValue(f"a seed must be a whole number, not {seed_state!r}")
    _generator.seed(int(seed_state))


def next_key() -> tuple[int, int]:
    return divmod(_generator.getrandbits(64), 2**32)


def __getattr__(name: str) -> Any:
    samplers = "refold.mx.ndarray.random"  # which imports this module
    if name.startswith("_") or name not in import_module(samplers).__all__:
        raise MissingName(f"Refold has no mx.random.{name}")
    return getattr(import_module(samplers), name)

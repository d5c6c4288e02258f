"""The generator from which each random step draws its key."""

import numbers
from random import Random

from refold.errors import Error
from refold.mx.context import Context

__all__ = ["seed"]

_generator = Random()


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Makes the random operators repeatable. All contexts share one generator."""
    if not isinstance(seed_state, numbers.Integral):
        raise Error(f"a seed must be a whole number, not {seed_state!r}")
    _generator.seed(int(seed_state))


def next_key() -> tuple[int, int]:
    return divmod(_generator.getrandbits(64), 2**32)

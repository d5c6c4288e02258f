"""What a file may hold: far more than any real model, and little enough to refuse in time."""

from refold.errors import Error

MOST_NODES = 2_000_000
MOST_OUTPUTS = 100_000  # of one node
MOST_VALUES = 4_000_000  # the outputs of all nodes together
MOST_NESTING = 64  # of JSON's lists and objects
MOST_ARRAYS = 1_000_000
MOST_AXES = 32


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Error(f"it has {count:,} {what}, and the limit is {limit:,}")

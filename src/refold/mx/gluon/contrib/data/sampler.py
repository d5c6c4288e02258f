"""Reading samples at a stride."""

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.gluon.data.sampler import ListedSampler


class IntervalSampler(ListedSampler):
    """Every `interval`-th index from 0. With `rollover`, then those from 1, from 2, and so on."""

    def __init__(self, length: int, interval: int, rollover: bool = True) -> None:
        if not 1 <= interval <= length:
            raise FailedCheck(f"interval must be from 1 to the length, {length}, not {interval}")
        starts = range(interval if rollover else 1)
        super().__init__([index for start in starts for index in range(start, length, interval)])

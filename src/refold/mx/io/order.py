"""Which samples go in each batch, above all in the last of an epoch."""

import math

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.messages import require_one_of

ENDINGS = ("pad", "discard", "roll_over")


class Order:
    """The order of the samples in each epoch. `ending` says what becomes of a last batch that is
    not full. "pad" fills it from the start, "discard" drops it, and "roll_over" has it open the
    next epoch. "round" is like "pad", but the next epoch goes on from there."""

    def __init__(self, count: int, batch_size: int, ending: str) -> None:
        if batch_size < 1 or count < 1:
            raise Error(f"cannot make batches of {batch_size} from {count} samples")
        self.samples: Array = np.arange(count)  # may be rearranged before each `restart`
        self._batch_size, self._ending = batch_size, ending
        self._carried, self._skipped = self.samples[:0], 0
        self._waiting, self._repeated = self.samples[:0], 0

    def restart(self) -> None:
        self._waiting = np.concatenate([self._carried, self.samples[self._skipped :]])
        self._repeated = len(self._carried)
        self._carried, self._skipped = self.samples[:0], 0

    def take(self) -> tuple[Array, int] | None:
        """Returns the samples of the next batch, and how many of them belong to another epoch."""
        chosen, self._waiting = np.split(self._waiting, [self._batch_size])
        missing = self._batch_size - len(chosen)
        if not missing:
            pad, self._repeated = self._repeated, 0
            return chosen, pad
        if len(chosen) and self._ending in ("pad", "round"):
            self._skipped = missing % len(self.samples) if self._ending == "round" else 0
            return np.concatenate([chosen, np.resize(self.samples, missing)]), missing
        if len(chosen) and self._ending == "roll_over":
            self._carried = chosen
        return None


def checked_ending(last_batch_handle: str) -> str:
    require_one_of(last_batch_handle, ENDINGS, "last_batch_handle", Error)
    return last_batch_handle


def share(count: int, part_index: int, num_parts: int) -> slice:
    """Returns one worker's part of the samples."""
    if not 0 <= part_index < num_parts:
        raise Error(f"part_index must be from 0 to {num_parts - 1}, not {part_index}")
    return slice(*[math.ceil(count * part / num_parts) for part in (part_index, part_index + 1)])

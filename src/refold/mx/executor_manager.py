"""`mx.executor_manager`, from which the data loaders of R-CNN and its heirs import one function."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from refold.errors import Error

__all__: list[str] = []


def _shares(batch_size: int, work_load_list: Sequence[float]) -> list[int]:
    """Returns how many rows of a batch each device gets. The last takes what rounding leaves."""
    shares = [round(load * batch_size / sum(work_load_list)) for load in work_load_list]
    ends = [0, *[min(end, batch_size) for end in accumulate(shares[:-1])], batch_size]
    return [stop - start for start, stop in pairwise(ends)]


def _split_input_slice(batch_size: int, work_load_list: Sequence[float]) -> list[slice]:
    """Returns the rows of a batch for each device, in proportion to its work load."""
    if not all(shares := _shares(batch_size, work_load_list)):
        raise Error(f"a batch of {batch_size} is too small to split among {len(shares)} devices")
    return [slice(start, stop) for start, stop in pairwise(accumulate(shares, initial=0))]

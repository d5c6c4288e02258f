"""What a step raises for values that PyTorch's own kernel would have refused."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from refold.errors import Error
from refold.torch import internals, memories

LONGEST_ASSERTION = 250  # characters that CUDA's kernel takes


class LinAlgError(Error, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix could not be factorised."""


class Fault(NamedTuple):
    """An error that is raised only if the data of a call give cause."""

    message: str
    kind: type[Error] = Error


def raise_fault(faults: Sequence[Fault], number: torch.Tensor) -> None:
    """Raises the fault of that number, counted from 1, unless the number is 0.

    Reading it from a GPU would wait for the step. So there it is an assertion on the device, as a
    bad index is in PyTorch. That too waits for a factorisation, whose failure programs catch.
    """
    is_caught = any(fault.kind is LinAlgError for fault in faults)
    may_wait = is_caught or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    if memories.is_gpu(number.device) and not may_wait:
        causes = ", or ".join(dict.fromkeys(fault.message for fault in faults))
        internals.assert_on_device(number == 0, causes[:LONGEST_ASSERTION])
    elif found := int(number):
        raise faults[found - 1].kind(faults[found - 1].message)

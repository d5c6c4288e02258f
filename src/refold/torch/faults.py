"""What a step raises for values that PyTorch's own kernel would have refused."""

from typing import NamedTuple

import torch

from refold.errors import Error


class LinAlgError(Error, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix could not be factorised."""


class Fault(NamedTuple):
    """An error that is raised only if the data of a call give cause."""

    message: str
    kind: type[Error] = Error

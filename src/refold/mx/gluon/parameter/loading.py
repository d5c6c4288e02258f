"""Matches a file's arrays with a network's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import listing
from refold.mx.gluon.parameter.base import Parameter
from refold.mx.ndarray.ndarray import NDArray


class _Surplus(FailedCheck, InvalidValue):
    """A file has arrays that the network lacks. MXNet raises either base class, by the kind of
    file."""


class Loading(NamedTuple):
    """How saved arrays become the values of parameters."""

    ctx: Any
    allow_missing: bool
    ignore_extra: bool
    cast_dtype: bool
    dtype_source: str

    def fill(
        self, targets: Mapping[str, Parameter], arrays: dict[str, NDArray], source: object
    ) -> None:
        """Loads the arrays into the parameters, after checking all of them. A parameter with
        several names needs only one. Each array leaves `arrays` as it is loaded, so that memory
        does not hold both copies."""
        found = {targets[name] for name in arrays if name in targets}
        missing = [name for name, parameter in targets.items() if parameter not in found]
        if missing and not self.allow_missing:
            raise FailedCheck(
                f"{source} has no parameter {listing(missing)}; it has {listing(arrays)}. "
                "Pass allow_missing=True to load the rest"
            )
        if (extra := [name for name in arrays if name not in targets]) and not self.ignore_extra:
            raise _Surplus(
                f"{source} has {listing(extra)}, which the network lacks; it has "
                f"{listing(targets)}. Pass ignore_extra=True to load the rest"
            )
        names = [name for name in arrays if name in targets]
        for name in names:
            targets[name]._require_loadable(arrays[name], self.ctx, self.cast_dtype)
        for name in names:
            targets[name]._load_init(arrays.pop(name), self.ctx, self.cast_dtype, self.dtype_source)

"""What an executor needs beside its compiled step: arrays for its variables, states and taps."""

from refold.mx.binding.variables import (
    Arrays,
    Bound,
    Requests,
    allocated,
    by_variable,
    checked,
    collected,
    given_dtypes,
    given_shapes,
    requests_for,
    with_sparse_marked,
)

__all__ = [
    "Arrays",
    "Bound",
    "Requests",
    "allocated",
    "by_variable",
    "checked",
    "collected",
    "given_dtypes",
    "given_shapes",
    "requests_for",
    "with_sparse_marked",
]

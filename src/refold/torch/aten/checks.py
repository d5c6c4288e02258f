"""Assertions, and what PyTorch's kernels require of values but its decompositions do not.

An entry that only checks returns NotImplemented, which leaves the work to the decomposition.
"""

from typing import Any

from refold.errors import Error
from refold.ir.elementwise import equal, not_equal
from refold.ir.graph import Value
from refold.ir.types import replaced
from refold.torch.aten.table import Call, lowers
from refold.torch.faults import Fault, LinAlgError


@lowers("_assert_async")
def assertion(call: Call, holds: Value, message: str = "an assertion failed") -> list[Value]:
    call.capture.fail_if(equal(holds, 0), Fault(message))
    return []


@lowers("_linalg_check_errors")
def factorised(call: Call, status: Value, function: str) -> list[Value]:
    cause = "not positive-definite" if "cholesky" in function else "singular"
    call.capture.fail_if(
        not_equal(status, 0), Fault(f"{function}: a matrix is {cause}", LinAlgError)
    )
    return []


@lowers("binary_cross_entropy")
def probabilities(call: Call, x: Value, targets: Value, *_: Any) -> Any:
    call.require_fractions(x, "the inputs of binary_cross_entropy")
    call.require_fractions(targets, "the targets of binary_cross_entropy")
    return NotImplemented


@lowers("quantile.default", "nanquantile.default")
def shares(call: Call, x: Value, wanted: Value, *_: Any) -> Any:
    call.require_fractions(wanted, "quantiles")
    return NotImplemented


@lowers("normal.Tensor_Tensor", "normal.float_Tensor")
def deviations(call: Call, mean: Any, deviation: Value) -> Any:
    fault = Fault("the standard deviations of normal must be 0 or more")
    call.capture.fail_if((deviation >= 0) ^ True, fault)
    return NotImplemented


@lowers("index_add", "index_copy")
def places(call: Call, x: Value, dim: int, indices: Value, source: Value) -> Any:
    """Unlike the indexing that they decompose into, they neither broadcast their source nor count
    an index from the end."""
    if x.rank and source.rank and source.shape != replaced(x.shape, dim % x.rank, indices.size):
        wanted = f"{indices.size} places on axis {dim} of {x.shape}"
        raise Error(f"a source of shape {source.shape} does not fit {wanted}")
    call.capture.require_inside(indices, 0, x.shape[dim] if x.rank else 1, "an index")
    return NotImplemented


@lowers("multi_margin_loss")
def label(call: Call, scores: Value, labels: Value, *_: Any) -> Any:
    call.capture.require_inside(labels, 0, scores.shape[-1] if scores.rank else 1, "a label")
    return NotImplemented


@lowers("multilabel_margin_loss_forward")
def lists_of_labels(call: Call, scores: Value, labels: Value, *_: Any) -> Any:
    """A label of -1 ends its list."""
    call.capture.require_inside(labels, -1, scores.shape[-1] if scores.rank else 1, "a label")
    return NotImplemented

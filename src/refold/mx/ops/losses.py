"""Loss heads. Their gradient is their own, whatever `backward` is given for them."""

import math
from typing import Literal

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.losses import (
    CrossEntropy,
    Hinge,
    Loss,
    Normalization,
    Regression,
    WeightedCrossEntropy,
)
from refold.ir.reductions import reduce_sum
from refold.ir.types import require
from refold.ir.views import reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, same_shape, tie_shapes
from refold.ops.indexing import checked_indices
from refold.ops.losses import cross_entropy
from refold.ops.shapes import drop_axis


@operator("MakeLoss", shapes=same_shape)
def make_loss(
    data: Value,
    *,
    grad_scale: float = 1,
    valid_thresh: float = 0,
    normalization: Normalization = "null",
) -> Value:
    return Loss(grad_scale, normalization, valid_thresh)(data)


operator("make_loss", shapes=same_shape, outputs=lambda _: ["loss"])(lambda data: Loss()(data))


def _class_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, label = inputs
    tie_shapes(data, outputs[0])
    if data.shape and data.complete and not label.complete:
        pixels = math.prod(filter(None, data.shape[2:]))
        label.learn_shape((data.shape[0], pixels) if settings.multi_output else data.shape[:-1])


@operator("SoftmaxOutput", "Softmax", shapes=_class_shapes)
def softmax_output(
    data: Value,
    label: Value,
    *,
    grad_scale: float = 1,
    ignore_label: float = -1,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: Normalization = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0,
) -> Value:
    require(data.rank > 1, "data must have 2 or more dimensions")
    require(math.isfinite(ignore_label), "ignore_label must be a class number")
    at = -1 if preserve_shape and not multi_output else 1
    rows, pixels = math.prod(data.shape[:at]), math.prod(data.shape[2:]) if multi_output else 1
    scores = data if multi_output else reshape(data, (rows, math.prod(data.shape[at:])))
    head = WeightedCrossEntropy if out_grad else CrossEntropy
    if label.shape == data.shape:
        return reshape(head(grad_scale, soft=True)(scores, label), data.shape)
    fits = label.size == rows * pixels or (label.shape == data.shape[:-1] and not multi_output)
    require(fits, f"label must hold {rows * pixels} class numbers, or have the shape of data")
    divisor = {"null": pixels, "batch": rows * pixels, "valid": 1}[normalization]
    loss = head(
        grad_scale / max(divisor, 1),
        smoothing=0 if multi_output else smooth_alpha,
        ignored=int(ignore_label) if use_ignore else None,
        uncounted=int(ignore_label) if normalization == "valid" else None,
    )
    return reshape(loss(scores, label), data.shape)


def _target_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, label = inputs
    tie_shapes(data, outputs[0])
    if data.shape and data.complete and not label.complete:
        label.learn_shape(data.shape[:1] if data.shape[1:] == (1,) else data.shape)


def _regression(name: str, error: Literal["squared", "absolute", "logistic"]) -> None:
    @operator(name, shapes=_target_shapes)
    def lower(data: Value, label: Value, *, grad_scale: float = 1) -> Value:
        fits = label.size == data.size and label.shape[:1] == data.shape[:1]
        require(fits, "label must hold one value for each element of data")
        scale = grad_scale / max(math.prod(data.shape[1:]), 1)
        return Regression(error, scale)(data, reshape(label, data.shape))


_regression("LinearRegressionOutput", "squared")
_regression("MAERegressionOutput", "absolute")
_regression("LogisticRegressionOutput", "logistic")


def _row_labels(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, label = inputs
    label.learn_shape(None if data.shape is None else data.shape[:1])


@operator("SVMOutput", shapes=_row_labels)
def svm_output(
    data: Value,
    label: Value,
    *,
    margin: float = 1,
    regularization_coefficient: float = 1,
    use_linear: bool = False,
) -> Value:
    hinge = Hinge(margin, regularization_coefficient, squared=not use_linear)
    scores = reshape(data, (label.size, math.prod(data.shape[1:])))
    return reshape(hinge(scores, reshape(label, (label.size, 1))), data.shape)


@operator("softmax_cross_entropy", shapes=_row_labels)
def softmax_cross_entropy(data: Value, label: Value) -> Value:
    require(data.rank == 2, "data must have 2 dimensions")
    classes = data.shape[1]
    message = f"softmax_cross_entropy: label {{}} is out of range for {classes} classes"
    label = checked_indices(cast(label, INT64), 0, classes - 1, message)
    return reduce_sum(drop_axis(cross_entropy(data, label)), [0])

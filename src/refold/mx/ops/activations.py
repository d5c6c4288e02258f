"""Activations, the softmax family and dropout."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from refold.ir.composites import LogSoftmax, Relu, Sigmoid, Softmax
from refold.ir.elementwise import cast, erf, exp, expm1, log1p, minimum, select, tanh
from refold.ir.graph import Primitive, Value
from refold.ir.types import BOOL, DType, Shape, replaced, require
from refold.ir.views import broadcast, positions_along, reshape
from refold.mx.ops.arithmetic import softsign
from refold.mx.ops.attributes import Settings
from refold.mx.ops.indexing import clipped
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import (
    Slots,
    axis_of,
    chosen_dtype,
    dtype_of_first,
    same_shape,
    shape_of_first,
    tie_shapes,
)
from refold.mx.ops.shaping import along

_SELU_SCALE, _SELU_SLOPE = 1.0507009873554805, 1.6732632423543772
_LINEAR_FROM = 20  # where softrelu(x) rounds to x


def _softrelu(x: Value) -> Value:
    # The branch not taken must stay finite, or its zero gradient becomes NaN.
    return select(x > _LINEAR_FROM, x, log1p(exp(minimum(x, _LINEAR_FROM))))


_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "log_sigmoid": lambda x: -_softrelu(-x),
    "mish": lambda x: x * tanh(_softrelu(x)),
    "relu": Relu(),
    "sigmoid": Sigmoid(),
    "softrelu": _softrelu,
    "softsign": softsign,
    "tanh": tanh,
}


@operator("Activation", shapes=same_shape)
def activation(
    data: Value,
    *,
    act_type: Literal["relu", "sigmoid", "softrelu", "softsign", "tanh", "log_sigmoid", "mish"],
) -> Value:
    return _ACTIVATIONS[act_type](data)


def _slope_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, *slopes = inputs
    tie_shapes(data, outputs[0])
    if slopes and slopes[0].shape is None and data.shape and (size := data.shape[:2][-1]):
        slopes[0].learn_shape((size,))


@operator(
    "LeakyReLU",
    shapes=_slope_shapes,
    takes_optional=lambda settings: settings.act_type == "prelu",
    initial={"gamma": '["Constant", {"value": 0.25}]'},
)
def leaky_relu(
    data: Value,
    gamma: Value | None = None,
    *,
    act_type: Literal["elu", "gelu", "leaky", "prelu", "rrelu", "selu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    run: LoweringContext,
) -> Value:
    if act_type == "gelu":
        return data * 0.5 * (erf(data * math.sqrt(0.5)) + 1)
    if act_type == "selu":
        return select(data > 0, data, expm1(minimum(data, 0)) * _SELU_SLOPE) * _SELU_SCALE
    if act_type == "elu":
        return select(data > 0, data, expm1(minimum(data, 0)) * slope)
    factor: Value | float = slope
    if gamma is not None:
        factor = along(gamma, 1, data.rank) if gamma.rank == 1 < data.rank else gamma
    elif act_type == "rrelu":
        share = cast(run.uniform(data.shape), data.dtype) if run.training else 0.5
        factor = share * (upper_bound - lower_bound) + lower_bound
    return select(data > 0, data, data * factor)


@operator("hard_sigmoid", shapes=same_shape)
def hard_sigmoid(data: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    line = data * alpha + beta
    return select(line <= 0, 0, select(line >= 1, 1, line))


def _length_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, *lengths = inputs
    tie_shapes(data, outputs[0])
    if lengths and data.shape:
        axis = axis_of(settings.axis, len(data.shape))
        lengths[0].learn_shape(data.shape[:axis] + data.shape[axis + 1 :] or (1,))


def _softmax_family(name: str, function: Callable[[Value, int], Value]) -> None:
    @operator(
        name,
        shapes=_length_shapes,
        dtypes=chosen_dtype(),
        takes_optional=lambda settings: bool(settings.use_length),
    )
    def lower(
        data: Value,
        length: Value | None = None,
        *,
        axis: int = -1,
        temperature: float | None = None,
        dtype: DType | None = None,
        use_length: bool | None = False,
    ) -> Value:
        axis, result = axis_of(axis, data.rank), data.dtype if dtype is None else dtype
        x = cast(data, max(data.dtype, result))
        x = x if temperature is None else x / temperature
        if length is None:
            return cast(function(x, axis), result)
        require(name == "softmax", "use_length is supported only by softmax")
        lengths = clipped(reshape(length, replaced(x.shape, axis, 1)), 0, x.shape[axis])
        inside = positions_along(axis, x.shape, lengths.dtype) < lengths
        return cast(select(inside, function(select(inside, x, -math.inf), axis), 0), result)


_softmax_family("softmax", lambda x, axis: Softmax(axis)(x))
_softmax_family("softmin", lambda x, axis: Softmax(axis)(-x))
_softmax_family("log_softmax", lambda x, axis: LogSoftmax(axis)(x))


def _masked(name: str, function: Callable[[int], Primitive], elsewhere: float) -> None:
    @operator(name, shapes=shape_of_first, dtypes=dtype_of_first)
    def lower(
        data: Value,
        mask: Value,
        *,
        axis: int = -1,
        temperature: float | None = None,
        normalize: bool | None = True,
    ) -> Value:
        require(data.dtype.kind == "f", "data must hold floats")
        inside, lowest = broadcast(cast(mask, BOOL), data.shape), float(np.finfo(data.dtype).min)
        x = select(inside, data / (temperature or 1), lowest)  # finite, lest an empty row be NaN
        return select(inside, function(axis_of(axis, data.rank))(x), elsewhere)


_masked("masked_softmax", Softmax, 0)
_masked("masked_log_softmax", LogSoftmax, -math.inf)


@operator("SoftmaxActivation", shapes=same_shape)
def softmax_activation(data: Value, *, mode: Literal["channel", "instance"] = "instance") -> Value:
    return Softmax(axis_of(1 if mode == "channel" else -1, data.rank))(data)


@operator("Dropout", shapes=same_shape)
def dropout(
    data: Value,
    *,
    p: float = 0.5,
    mode: Literal["always", "training"] = "training",
    axes: Shape = (),
    run: LoweringContext,
) -> Value:
    require(0 <= p <= 1, f"p must be from 0 to 1, not {p}")
    shared = {axis_of(axis, data.rank) for axis in axes}
    if p == 0 or not (run.training or mode == "always"):
        return data
    draws = run.uniform(tuple(1 if axis in shared else n for axis, n in enumerate(data.shape)))
    return data * (cast(draws >= p, data.dtype) * (1 / (1 - p) if p < 1 else 0))

"""Activations, the softmax family and dropout."""

from collections.abc import Callable
from typing import Literal

from refold.ir.dtypes import BOOL, DType, wider
from refold.ir.elementwise import cast, tanh
from refold.ir.graph import Value
from refold.ir.types import Shape, require
from refold.ir.views import broadcast
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import (
    Slots,
    chosen_dtype,
    dtype_of_first,
    same_shape,
    shape_of_first,
    tie_shapes,
)
from refold.ops import activations, random
from refold.ops.shapes import along, axis_of

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "log_sigmoid": activations.log_sigmoid,
    "mish": activations.mish,
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "softrelu": activations.softplus,
    "softsign": activations.softsign,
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
        return activations.gelu(data)
    if act_type == "selu":
        return activations.selu(data)
    if act_type == "elu":
        return activations.elu(data, slope)
    if act_type == "rrelu":
        source = run if run.training else None
        return activations.randomised_relu(data, lower_bound, upper_bound, source)
    if gamma is not None and gamma.rank == 1 and data.rank > 1:
        gamma = along(gamma, 1, data.rank)
    return activations.leaky_relu(data, gamma or slope)


@operator("hard_sigmoid", shapes=same_shape)
def hard_sigmoid(data: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(data, alpha, beta)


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
        x = cast(data, wider(data.dtype, result))
        x = x if temperature is None else x / temperature
        if length is None:
            return cast(function(x, axis), result)
        require(name == "softmax", "use_length is supported only by softmax")
        return cast(activations.softmax_of_first(x, length, axis), result)


_softmax_family("softmax", activations.softmax)
_softmax_family("softmin", lambda x, axis: activations.softmax(-x, axis))
_softmax_family("log_softmax", activations.log_softmax)


def _masked(name: str, logarithm: bool) -> None:
    @operator(name, shapes=shape_of_first, dtypes=dtype_of_first)
    def lower(
        data: Value,
        mask: Value,
        *,
        axis: int = -1,
        temperature: float | None = None,
        normalize: bool | None = True,
    ) -> Value:
        inside = broadcast(cast(mask, BOOL), data.shape)
        return activations.masked_softmax(data / (temperature or 1), inside, axis, logarithm)


_masked("masked_softmax", logarithm=False)
_masked("masked_log_softmax", logarithm=True)


@operator("SoftmaxActivation", shapes=same_shape)
def softmax_activation(data: Value, *, mode: Literal["channel", "instance"] = "instance") -> Value:
    return activations.softmax(data, 1 if mode == "channel" else -1)


@operator("Dropout", shapes=same_shape)
def dropout(
    data: Value,
    *,
    p: float = 0.5,
    mode: Literal["always", "training"] = "training",
    axes: Shape = (),
    run: LoweringContext,
) -> Value:
    return random.dropout(run if run.training or mode == "always" else None, data, p, axes)

"""Batch, layer, instance and L2 normalisation."""

from collections.abc import Callable
from typing import Literal

from refold.ir.composites import Normalize, widen
from refold.ir.elementwise import cast, sqrt
from refold.ir.graph import Value
from refold.ir.reductions import sum_products
from refold.ir.types import require, widened
from refold.ir.views import full_like, reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import Run, operator
from refold.mx.ops.relations import Slots, axis_of, same_shape, tie_dtypes, tie_shapes
from refold.mx.ops.shaping import along


def _per_channel(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, *vectors = inputs
    tie_shapes(data, outputs[0])
    if data.shape:
        channels = data.shape[axis_of(getattr(settings, "axis", 1), len(data.shape))]
        for vector in vectors:
            vector.learn_shape((channels,))


def _wide_statistics(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(inputs[0], outputs[0])
    if (dtype := inputs[0].dtype) is not None:
        for slot in (*inputs[1:], *outputs[1:]):
            slot.learn_dtype(widened(dtype))


def _with_statistics(*names: str) -> Callable[[Settings], tuple[str, ...]]:
    return lambda settings: ("output", *names) if settings.output_mean_var else ("output",)


@operator(
    "BatchNorm",
    shapes=_per_channel,
    dtypes=_wide_statistics,
    outputs=_with_statistics("mean", "var"),
    states=("moving_mean", "moving_var"),
    initial={"moving_mean": '["zero", {}]', "moving_var": '["one", {}]'},
)
def batch_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    run: Run,
) -> list[Value]:
    """As in MXNet, the output called "var" is 1 / deviation."""
    axis = axis_of(axis, data.rank)
    gamma = full_like(gamma, 1) if fix_gamma else gamma

    def spread(vector: Value) -> Value:
        return along(vector, axis, data.rank)

    if run.training and not use_global_stats:
        others = tuple(number for number in range(data.rank) if number != axis)
        y, *statistics = Normalize(others, eps).apply(data, spread(gamma), spread(beta))
        mean, variance, scale = (reshape(value, gamma.shape) for value in statistics)
        run.update(moving_mean, lambda old: old * momentum + mean * (1 - momentum))
        run.update(moving_var, lambda old: old * momentum + variance * (1 - momentum))
        return [y, mean, scale] if output_mean_var else [y]
    deviation = sqrt(moving_var + eps)
    y = (widen(data) - spread(moving_mean)) * spread(gamma / deviation) + spread(beta)
    y = cast(y, data.dtype)
    return [y, moving_mean, 1 / deviation] if output_mean_var else [y]


@operator("LayerNorm", shapes=_per_channel, outputs=_with_statistics("mean", "std"))
def layer_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> list[Value]:
    axis = axis_of(axis, data.rank)
    gamma, beta = along(gamma, axis, data.rank), along(beta, axis, data.rank)
    y, mean, _, scale = Normalize((axis,), eps).apply(data, gamma, beta)
    return [y, cast(mean, y.dtype), cast(1 / scale, y.dtype)] if output_mean_var else [y]


@operator("InstanceNorm", shapes=_per_channel)
def instance_norm(data: Value, gamma: Value, beta: Value, *, eps: float = 1e-3) -> Value:
    require(data.rank > 2, "data must have 3 or more dimensions")
    pixels = tuple(range(2, data.rank))
    return Normalize(pixels, eps)(data, along(gamma, 1, data.rank), along(beta, 1, data.rank))


@operator("L2Normalization", shapes=same_shape)
def l2_normalization(
    data: Value, *, eps: float = 1e-10, mode: Literal["channel", "instance", "spatial"] = "instance"
) -> Value:
    axes = range(2 if mode == "spatial" else 1, 2 if mode == "channel" else data.rank)
    require(axes.start < data.rank, f"data has too few dimensions for mode {mode!r}")
    x = widen(data)
    return cast(x / sqrt(sum_products(x, x, axes) + eps), data.dtype)

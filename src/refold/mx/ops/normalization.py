"""Batch, layer, group, instance, L2 and local response normalisation."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from refold.ir.composites import Normalize, Relu, sum_pool, widen
from refold.ir.elementwise import cast, power, sqrt
from refold.ir.graph import Value
from refold.ir.reductions import sum_products
from refold.ir.types import FLOAT32, require, widened
from refold.ir.views import full_like, move_axis, reshape
from refold.mx.ops.attributes import Count, Floats, Settings
from refold.mx.ops.creation import vector
from refold.mx.ops.layers import sliding
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import Slots, axis_of, fixed_dtype, same_shape, tie_dtypes, tie_shapes
from refold.mx.ops.shaping import along


def _per_channel(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, *vectors = inputs
    tie_shapes(data, outputs[0])
    if data.shape:
        channels = data.shape[axis_of(getattr(settings, "axis", 1), len(data.shape))]
        for slot in vectors:
            slot.learn_shape((channels,))


def _wide_statistics(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(inputs[0], outputs[0])
    if (dtype := inputs[0].dtype) is not None:
        for slot in (*inputs[1:], *outputs[1:]):
            slot.learn_dtype(widened(dtype))


def _with_statistics(*names: str) -> Callable[[Settings], tuple[str, ...]]:
    return lambda settings: ("output", *names) if settings.output_mean_var else ("output",)


_BATCH_NORM = {
    "shapes": _per_channel,
    "dtypes": _wide_statistics,
    "outputs": _with_statistics("mean", "var"),
    "states": lambda settings: ("moving_mean", "moving_var"),
    "initial": {"moving_mean": '["zero", {}]', "moving_var": '["one", {}]'},
}


@operator("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", **_BATCH_NORM)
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
    run: LoweringContext,
) -> list[Value]:
    """As in MXNet, the output called "var" is 1 / deviation."""
    axis = axis_of(axis, data.rank)
    gamma = full_like(gamma, 1) if fix_gamma else gamma

    def spread(values: Value) -> Value:
        return along(values, axis, data.rank)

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


@operator("_contrib_BatchNormWithReLU", **_BATCH_NORM)
@functools.wraps(batch_norm)
def batch_norm_with_relu(*inputs: Value, **settings: Any) -> list[Value]:
    y, *statistics = batch_norm(*inputs, **settings)
    return [Relu()(y), *statistics]


@operator("_contrib_SyncBatchNorm", **_BATCH_NORM)
def synchronized_batch_norm(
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
    ndev: int = 1,
    key: str = "",
    run: LoweringContext,
) -> list[Value]:
    """An executor has the whole batch, so there is nothing to synchronise."""
    return batch_norm(
        *(data, gamma, beta, moving_mean, moving_var),
        eps=eps,
        momentum=momentum,
        fix_gamma=fix_gamma,
        use_global_stats=use_global_stats,
        output_mean_var=output_mean_var,
        run=run,
    )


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


def _group_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    data, gamma, beta = inputs
    tie_shapes(data, outputs[0])
    tie_shapes(gamma, beta)
    if gamma.shape is None:
        gamma.learn_shape((settings.num_groups,))


@operator("GroupNorm", shapes=_group_shapes, outputs=_with_statistics("mean", "std"))
def group_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    *,
    num_groups: Count = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> list[Value]:
    """MXNet 1.x has a gamma and a beta for each group, and 2.0 for each channel."""
    require(data.rank > 2, "data must have 3 or more dimensions")
    count, channels, *pixels = data.shape
    require(channels % num_groups == 0, f"{channels} channels cannot form {num_groups} groups")
    fits = gamma.shape in ((num_groups,), (channels,))
    require(fits, "gamma must have an element for each group or each channel")
    x = reshape(data, (count, num_groups, channels // num_groups, math.prod(pixels)))
    gamma, beta = (reshape(v, (1, num_groups, v.size // num_groups, 1)) for v in (gamma, beta))
    y, mean, _, scale = Normalize((2, 3), eps).apply(x, gamma, beta)
    statistics = [reshape(cast(v, y.dtype), (count, num_groups)) for v in (mean, 1 / scale)]
    return [reshape(y, data.shape), *(statistics if output_mean_var else ())]


@operator("LRN", shapes=same_shape)
def local_response(
    data: Value, *, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2, nsize: Count
) -> Value:
    require(nsize % 2 == 1, f"nsize must be odd, not {nsize}")
    x, window = widen(data), sliding((nsize,), (), (), (nsize // 2,), first_axis=1)
    energy = sum_pool(x * x, window) * (alpha / nsize) + knorm
    usual = beta == 0.75  # two roots cost far less than a power
    return cast(x / (sqrt(energy * sqrt(energy)) if usual else power(energy, beta)), data.dtype)


@operator("_image_to_tensor", dtypes=fixed_dtype(FLOAT32))
def image_to_tensor(data: Value) -> Value:
    require(data.rank in (3, 4), "needs an image or a batch of them, channels last")
    return cast(move_axis(data, -1, -3), FLOAT32) / 255


@operator("_image_normalize", shapes=same_shape)
def normalize_image(data: Value, *, mean: Floats = (0,), std: Floats = (1,)) -> Value:
    require(data.rank in (3, 4), "needs an image or a batch of them, channels first")
    centre, spread = (along(vector(v[: data.shape[-3]], data.dtype), 0, 3) for v in (mean, std))
    return (data - centre) / spread

"""Batch, layer, group, instance, L2 and local response normalisation."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from refold.ir.composites import Relu
from refold.ir.dtypes import widened
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import Count, require
from refold.ir.views import full_like
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import Slots, same_shape, tie_dtypes, tie_shapes
from refold.ops import normalization
from refold.ops.shapes import axis_of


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
    if run.training and not use_global_stats:
        y, mean, variance, scale = normalization.batch_norm(data, gamma, beta, eps, axis)
        run.update(moving_mean, lambda old: normalization.moving_average(old, mean, momentum))
        run.update(moving_var, lambda old: normalization.moving_average(old, variance, momentum))
    else:
        vectors = gamma, beta, moving_mean, moving_var
        y, mean, _, scale = normalization.frozen_batch_norm(data, *vectors, eps, axis)
    return [y, mean, scale] if output_mean_var else [y]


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
    """One device's call ends before the next one's begins, so they cannot share statistics."""
    require(
        ndev <= 1 or use_global_stats or not run.training,
        f"SyncBatchNorm cannot share statistics among {ndev} devices in training. Give the whole "
        "batch to one device, with num_devices=1 (ndev=1) and a memory budget if it must fit",
    )
    return batch_norm(
        *(data, gamma, beta, moving_mean, moving_var),
        eps=eps,
        momentum=momentum,
        fix_gamma=fix_gamma,
        use_global_stats=use_global_stats,
        output_mean_var=output_mean_var,
        run=run,
    )


def _with_deviation(result: normalization.Normalised, wanted: bool) -> list[Value]:
    y, mean, _, scale = result
    return [y, cast(mean, y.dtype), cast(1 / scale, y.dtype)] if wanted else [y]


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
    return _with_deviation(normalization.layer_norm(data, gamma, beta, eps, axis), output_mean_var)


@operator("InstanceNorm", shapes=_per_channel)
def instance_norm(data: Value, gamma: Value, beta: Value, *, eps: float = 1e-3) -> Value:
    return normalization.instance_norm(data, gamma, beta, eps).y


@operator("L2Normalization", shapes=same_shape)
def l2_normalization(
    data: Value, *, eps: float = 1e-10, mode: Literal["channel", "instance", "spatial"] = "instance"
) -> Value:
    axes = range(2 if mode == "spatial" else 1, 2 if mode == "channel" else data.rank)
    require(axes.start < data.rank, f"data has too few dimensions for mode {mode!r}")
    return normalization.unit_length(data, axes, eps)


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
    result = normalization.group_norm(data, gamma, beta, eps, num_groups)
    return _with_deviation(result, output_mean_var)


@operator("LRN", shapes=same_shape)
def local_response(
    data: Value, *, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2, nsize: Count
) -> Value:
    return normalization.local_response_norm(data, nsize, alpha, beta, knorm)

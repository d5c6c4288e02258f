"""The operators of `mx.npx`. Most are classic operators under another name. Some have other names,
another order or other defaults for their arguments."""

from collections.abc import Callable
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidType
from refold.mx.numpy.fallback import in_numpy
from refold.mx.numpy.multiarray import apply, operand, sizes
from refold.mx.numpy.shaping import squeeze
from refold.mx.ops.registry import OPERATORS

_SAME_NAME = """
    add_n broadcast_greater broadcast_like cast digamma erf erfinv gamma gammaln gather_nd
    masked_log_softmax masked_softmax norm pad reshape_like scatter_nd shape_array slice slice_like
    smooth_l1 softsign stop_gradient topk
"""
_CONTRIB = """
    arange_like bipartite_matching box_decode box_encode box_iou box_nms
    interleaved_matmul_encdec_qk interleaved_matmul_encdec_valatt interleaved_matmul_selfatt_qk
    interleaved_matmul_selfatt_valatt round_ste sign_ste sldwin_atten_context
    sldwin_atten_mask_like sldwin_atten_score
"""
_OWN = "constraint_check index_add index_update relu sigmoid"
_OTHER_NAME = {
    "batch_flatten": "Flatten",
    "batch_norm_with_relu": "_contrib_BatchNormWithReLU",
    "ctc_loss": "CTCLoss",
    "deformable_convolution": "_contrib_DeformableConvolution",
    "dropout": "Dropout",
    "instance_norm": "InstanceNorm",
    "layer_norm": "LayerNorm",
    "leaky_relu": "LeakyReLU",
    "modulated_deformable_convolution": "_contrib_ModulatedDeformableConvolution",
    "multibox_detection": "_contrib_MultiBoxDetection",
    "multibox_prior": "_contrib_MultiBoxPrior",
    "multibox_target": "_contrib_MultiBoxTarget",
    "roi_align": "_contrib_ROIAlign",
    "roi_pooling": "ROIPooling",
    "scalar_poisson": "_random_poisson",
    "sequence_last": "SequenceLast",
    "sequence_mask": "SequenceMask",
    "sequence_reverse": "SequenceReverse",
    "slice_channel": "SliceChannel",
    "sync_batch_norm": "_contrib_SyncBatchNorm",
    "tensor_poisson": "_sample_poisson",
}


def operator_function(
    name: str, op: str, order: str = "", renamed: dict[str, str] | None = None, **defaults: Any
) -> Callable[..., Any]:
    """Returns the function `name`, which calls `op`. `order` lists the arguments that may be given
    by position, unless those are the operator's own. `renamed` maps keywords to the operator's."""
    declared, spelling = OPERATORS[op], renamed or {}
    positional = order.split() or [*declared.inputs, *declared.attributes]

    def call(*args: Any, **kwargs: Any) -> Any:
        if declared.variadic:
            return apply(op, *args, **kwargs)
        if len(args) > len(positional):
            raise InvalidType(f"{name} takes at most {len(positional)} arguments by position")
        given = defaults | dict(zip(positional, args, strict=False))
        for key, value in kwargs.items():
            if (key := spelling.get(key, key)) in positional[: len(args)]:
                raise InvalidType(f"{name} got {key!r} twice")
            given[key] = value
        if given.get("no_bias"):  # MXNet then ignores the bias
            given.pop("bias", None)
        inputs = [given.pop(key, None) for key in declared.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return apply(op, *inputs, **given)

    call.__name__ = call.__qualname__ = name
    return call


_WINDOW = "data weight bias kernel stride dilate pad"
_FILTERS = "num_filter num_group workspace no_bias cudnn_tune cudnn_off layout"
_POOLING = """
    data kernel stride pad pool_type pooling_convention global_pool cudnn_off p_value
    count_include_pad layout
"""
_RNN = """
    data parameters state state_cell sequence_length mode state_size num_layers bidirectional
    state_outputs p use_sequence_length projection_size lstm_state_clip_min lstm_state_clip_max
    lstm_state_clip_nan
"""
_STATISTICS = {"x": "data", "running_mean": "moving_mean", "running_var": "moving_var"}

_pick = operator_function("pick", "pick", "data index axis mode keepdims")
_embedding = operator_function("embedding", "Embedding")
_dense = operator_function("fully_connected", "FullyConnected")


def pick(data: Any, index: Any, axis: int = -1, mode: str = "clip", keepdims: bool = False) -> Any:
    if keepdims or getattr(data, "ndim", None) != 1:
        return _pick(data, index, axis, mode, keepdims)
    return squeeze(_pick(data, index, axis, mode))  # the classic operator leaves an axis


def embedding(
    data: Any, weight: Any, input_dim: Any = None, output_dim: Any = None, *args: Any, **kwargs: Any
) -> Any:
    rows, columns = input_dim or weight.shape[0], output_dim or weight.shape[1]
    return _embedding(data, weight, rows, columns, *args, **kwargs)


def fully_connected(
    x: Any = None,
    weight: Any = None,
    bias: Any = None,
    num_hidden: Any = None,
    no_bias: bool = True,
    flatten: bool = True,
    **kwargs: Any,
) -> Any:
    """As in MXNet 2.0, a bias counts only with `no_bias=False`."""
    x = kwargs.pop("data", x)
    return _dense(x, weight, bias, num_hidden or weight.shape[0], no_bias, flatten, **kwargs)


def reshape(a: Any, newshape: Any, reverse: bool = False, order: str = "C") -> Any:
    """Reshapes with codes: -1 infers a size, -2 keeps an axis, -3 drops one of size 1, -4 keeps the
    rest, -5 merges two, and -6 splits one into the next two sizes."""
    return apply("_npx_reshape", operand(a), newshape=sizes(newshape), reverse=reverse, order=order)


def nonzero(a: Any) -> Any:
    """Returns a row of coordinates for each element that is not zero."""
    return in_numpy(onp.argwhere, a if a.ndim else a.reshape(1))


FUNCTIONS = {name: operator_function(name, name) for name in _SAME_NAME.split()}
FUNCTIONS |= {name: operator_function(name, f"_contrib_{name}") for name in _CONTRIB.split()}
FUNCTIONS |= {name: operator_function(name, f"_npx_{name}") for name in _OWN.split()}
FUNCTIONS |= {name: operator_function(name, op) for name, op in _OTHER_NAME.items()}
FUNCTIONS |= {
    function.__name__: function
    for function in (
        *(embedding, fully_connected, nonzero, pick, reshape),
        operator_function("activation", "Activation", act_type="relu"),
        operator_function("batch_dot", "batch_dot", renamed={"a": "lhs", "b": "rhs"}),
        operator_function("batch_norm", "BatchNorm", renamed=_STATISTICS),
        operator_function("convolution", "Convolution", f"{_WINDOW} {_FILTERS}", num_filter=1),
        operator_function(
            "deconvolution",
            "Deconvolution",
            f"{_WINDOW} adj target_shape {_FILTERS}",
            num_filter=1,
            no_bias=False,
        ),
        operator_function("group_norm", "GroupNorm", eps=1e-3),
        operator_function(
            "log_softmax", "log_softmax", "data axis length temperature use_length dtype"
        ),
        operator_function("one_hot", "one_hot", renamed={"data": "indices"}),
        operator_function("pooling", "Pooling", _POOLING),
        operator_function("rnn", "RNN", _RNN),
        operator_function("softmax", "softmax", "data length axis temperature use_length dtype"),
    )
}

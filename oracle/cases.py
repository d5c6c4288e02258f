"""One use of an operator for each case. Its inputs are shapes, which get seeded random values, or
lists, or functions of a generator. Parameters that are left out are inferred and drawn too."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

# Random numbers differ by design, the user defines Custom, and only 2.0 exports NumPy operators.
UNCOMPARED = ("_random_", "_sample_", "_shuffle", "Custom", "_np")
UNCOMPARED += ("_image_random_flip", "_image_random_color_jitter")
UNCOMPARED += ("_image_random_saturation",)  # for which MXNet's grey is a share of the blue alone
UNCOMPARED += ("_foreach", "_while_loop", "_cond")  # which hold graphs, and have their own tests
UNCOMPARED += ("fill_element_0index",)  # which MXNet cannot put in a symbol


@dataclass
class Case:
    family: str
    name: str
    op: str
    inputs: dict
    settings: dict
    between: tuple = (-2, 2)
    gradients: bool | str = True  # or the inputs whose gradients are compared
    dtypes: dict = field(default_factory=dict)
    refused: str = ""  # where MXNet raises an error, part of Refold's message
    eager: bool = False  # it is called through `mx.nd` only


CASES, FAMILIES = [], []
family = FAMILIES.append  # the cases that follow have their answers in a file of that name


def case(
    ops, *inputs, between=(-2, 2), gradients=True, dtypes=None, refused="", eager=False, **settings
):
    """The inputs are called a, b, c and so on."""
    for op in ops.split():
        name = f"{op}-{sum(known.op.lower() == op.lower() for known in CASES)}"
        named = dict(zip("abcdef", inputs, strict=False))
        rest = (between, gradients, dtypes or {}, refused, eager)
        CASES.append(Case(FAMILIES[-1], name, op, named, settings, *rest))


def forward(ops, *inputs, **settings):
    case(ops, *inputs, gradients=False, **settings)


def eager(ops, *inputs, **settings):
    forward(ops, *inputs, eager=True, **settings)


def whole(low, high, *shape):
    return lambda rng: rng.randint(low, high, shape)


def boxes(*shape):
    def draw(rng):
        start = rng.uniform(0.05, 0.5, (*shape, 2))
        return np.concatenate([start, start + rng.uniform(0.2, 0.5, (*shape, 2))], -1)

    return draw


S, IMAGE = (2, 3, 4), (2, 4, 7, 6)

family("arithmetic")
case("abs sign negative square reciprocal relu sigmoid softsign tanh erf sin cos tan exp expm1", S)
case("sinh cosh arctan arcsinh cbrt rcbrt degrees radians identity BlockGrad make_loss", S)
case("_contrib_round_ste _contrib_sign_ste _contrib_div_sqrt_dim hard_sigmoid", S)
case("sqrt rsqrt log log2 log10 log1p arccosh gamma gammaln", S, between=(1.1, 5))
case("arcsin arccos arctanh erfinv", S, between=(-0.99, 0.99))
forward("gamma gammaln", S, between=(-3, 1))
forward("floor ceil trunc fix round rint logical_not", [-2.5, -1.5, -0.2, 0, 0.5, 1.5, 2.7])
forward("zeros_like ones_like shape_array size_array argmax_channel", S)
case("elemwise_add elemwise_sub elemwise_mul elemwise_div add_n _maximum _minimum _hypot", S, S)
case("_power _mod", S, S, between=(0.3, 3))
case("broadcast_power broadcast_mod", S, (3, 1), between=(0.3, 3))
for name in ["add", "sub", "mul", "div", "maximum", "minimum", "hypot"]:
    case(f"broadcast_{name}", (2, 1, 4), (3, 1))
for name in [
    "plus",
    "minus",
    "rminus",
    "mul",
    "div",
    "rdiv",
    "maximum",
    "minimum",
    "hypot",
    "power",
    "rpower",
    "mod",
    "rmod",
]:
    case(f"_{name}_scalar", S, scalar=1.3, between=(0.3, 3), gradients=name != "rmod")
for name in ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"):
    forward(f"_{name} broadcast_{name}", whole(-1, 2, 9), whole(-1, 2, 9))
    forward(f"_{name}_scalar", whole(-1, 2, 9), scalar=1)
for name in ("logical_and", "logical_or", "logical_xor"):
    forward(f"_{name} broadcast_{name}", whole(-1, 2, 9), whole(-1, 2, 9))
    forward(f"_{name}_scalar", whole(-1, 2, 9), scalar=1)
case("clip", S, a_min=-1, a_max=0.5)
case("clip", S, a_min=0.5, a_max=-1)
forward("_plus_scalar _rdiv_scalar", [1, 3], dtypes={"a": "int32"}, scalar=1.5, is_int=False)
case("smooth_l1 _contrib_gradientmultiplier", S, scalar=-1.5)
case("_contrib_quadratic", S, a=2, b=-1, c=3)
case("where", whole(0, 2, 2), S, S)
forward("Cast", S, dtype="int32")
forward("amp_cast", S, dtype="float32")
forward("amp_multicast", S, (2,), num_outputs=2)
forward("cast_storage", S, stype="default")
forward("_identity_with_attr_like_rhs", S, S)

family("constants")
forward("_zeros _ones", shape=(2, 3), dtype="int32")
forward("_full", shape=(2,), value=1.5)
forward("_arange", start=1, stop=4, step=0.7, repeat=2)
forward("_linspace", start=1, stop=4, num=5, endpoint=False)
forward("_eye", N=3, M=4, k=1)
forward("_contrib_arange_like", S, start=1, step=2, axis=-1)
forward("_contrib_arange_like _contrib_index_array", S)
forward("_contrib_index_array", S, axes=(2, 0))

family("reductions")
for settings in ({}, {"axis": (0, -1), "keepdims": True}, {"axis": 1, "exclude": True}):
    case("sum mean max min prod nansum nanprod", S, **settings)
case("norm", S, axis=1)
case("norm", S, ord=1, axis=(1, 2), keepdims=True)
case("moments", S, axes=(0, 2))
case("cumsum", S, axis=1)
case("cumsum", S)
forward("argmax argmin argsort", S, axis=1)
case("sort", S, axis=1, is_ascend=False)
for kind in ("value", "indices", "mask", "both"):
    case("topk", S, k=2, axis=1, ret_typ=kind, gradients=kind == "value")
forward("topk", S, k=3, axis=None, is_ascend=True, dtype="int32")

family("shapes")
case("Flatten transpose", S)
case("Reshape", S, shape=(0, -4, 1, -1, -2))
case("reshape_like", S, (6, 4), gradients="a")
case("expand_dims reverse", S, axis=1)
case("squeeze", (1, 3, 1), axis=2)
case("SwapAxis", S, dim1=0, dim2=2)
case("tile", S, reps=(2, 1, 1, 2))
case("repeat", S, repeats=2, axis=1)
case("broadcast_to", (1, 3), shape=(2, 0))
case("broadcast_axis", (1, 3, 1), axis=(0, 2), size=(2, 2))
case("broadcast_like", (1, 3), (2, 3), gradients="a")
case("Concat _rnn_param_concat", S, (2, 1, 4), dim=1)
case("stack", S, S, axis=-1)
case("SliceChannel", S, num_outputs=3, squeeze_axis=True)
case("_split_v2", S, indices=(0, 1, 3), axis=2)
case("slice", S, begin=(None, 2), end=(1, None), step=(1, -2))
case("slice_axis", S, axis=-1, begin=1, end=None)
case("slice_like", S, (1, 2, 2), axes=(1, 2), gradients="a")
forward("_slice_assign", S, (2, 2, 4), begin=(None, 2), end=(None, None), step=(1, -2))
forward("_slice_assign_scalar", S, scalar=3, begin=(1, 1), end=(2, 3))
case("depth_to_space", IMAGE, block_size=2)
case("space_to_depth", (2, 2, 4, 6), block_size=2)
for mode in ("constant", "edge", "reflect"):
    case("Pad", IMAGE, mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=2)

family("indexing")
case("take", S, whole(-5, 7, 2, 3), axis=1, mode="wrap", gradients="a")
case("pick", S, whole(-1, 5, 2, 4), axis=1, gradients="a")
case("Embedding", whole(0, 5, 2, 3), (5, 3), input_dim=5, output_dim=3, gradients="b")
forward("one_hot", whole(-1, 5, 6), depth=4, on_value=2, off_value=-1)
forward("batch_take", (3, 4), [0, 3, 1], dtypes={"b": "int32"})
case("gather_nd", S, [[[0, 1], [1, 1]], [[2, 0], [0, 1]]], gradients="a")
case("scatter_nd", (3, 4), [[0, 1, 1], [2, 0, 1]], shape=S, gradients="a")
forward("_contrib_index_copy", (4, 3), [2, 0], (2, 3))
forward("ravel_multi_index", [[0, 1], [2, 1], [3, 0]], shape=S)
forward("unravel_index", [0, 23, 7], shape=S)
forward("ravel_multi_index", [[1, 5], [7, -1]], shape=(3, 4))
forward("unravel_index", [13, -1], shape=(3, 4))
for k in (-1, 0, 2):
    case("diag", (3,), k=k)
    case("diag", (4, 2, 5), k=k, axis1=0, axis2=2)

family("products")
case("dot", S, (2, 5), transpose_a=True)
case("batch_dot linalg_gemm2", S, (2, 5, 4), transpose_b=True)
case("linalg_gemm2", (3, 2, 4), (3, 2, 5), transpose_a=True, alpha=2, axis=0)
case("linalg_gemm", S, (2, 4, 5), (2, 3, 5), alpha=2, beta=-1)
case("linalg_syrk", S, transpose=True, alpha=2)
case("linalg_trmm", (2, 4, 4), S, rightside=True, transpose=True, lower=False)
case("linalg_extractdiag linalg_makediag", (2, 4, 4), offset=-1)
case("linalg_sumlogdiag", (2, 3, 3), between=(1, 2))
forward("khatri_rao", (2, 3), (4, 3), (2, 3))
case("_contrib_interleaved_matmul_selfatt_qk", (3, 2, 12), heads=2)
case("_contrib_interleaved_matmul_selfatt_valatt", (3, 2, 12), (4, 3, 3), heads=2)
case("_contrib_interleaved_matmul_encdec_qk", (3, 2, 4), (5, 2, 8), heads=2)
case("_contrib_interleaved_matmul_encdec_valatt", (5, 2, 8), (4, 3, 5), heads=2)

family("layers")
case("FullyConnected", S, num_hidden=3, flatten=False)
SLIDING = {"kernel": (3, 2), "stride": (2, 1), "dilate": (1, 2), "pad": (1, 0)}
case("Convolution Deconvolution", IMAGE, num_filter=6, num_group=2, no_bias=False, **SLIDING)
case("Convolution", (1, 2, 4, 4, 4), kernel=(2, 3, 1), num_filter=2)
case("im2col", IMAGE, **SLIDING)
case("col2im", (2, 12, 16), output_size=(7, 6), **SLIDING)
for kind, convention in product(("max", "avg", "sum", "lp"), ("valid", "full")):
    window = {"kernel": (3, 2), "stride": (2, 2), "pad": (1, 0), "p_value": 2}
    case("Pooling", IMAGE, pool_type=kind, pooling_convention=convention, **window)
case("Pooling", IMAGE, pool_type="avg", kernel=(2, 2), pad=(1, 1), layout="NHWC")
case("Pooling", IMAGE, pool_type="avg", global_pool=True)
for kind in ("avg", "max"):  # on whole numbers, which tie
    old = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"}
    case("Pooling_v1", whole(-4, 2, 1, 2, 4, 5), pool_type=kind, **old)
case("Pooling_v1", (1, 2, 3, 3), global_pool=True)
for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    case("Activation", S, act_type=kind)
for kind in ("leaky", "elu", "gelu", "selu", "prelu"):
    case("LeakyReLU", S, act_type=kind, gradients={"selu": False, "prelu": "a"}.get(kind, True))
case("softmax log_softmax softmin", S, axis=1, temperature=2)
case("SoftmaxActivation", S, mode="channel")
forward("Dropout", S, p=0.3, axes=(0,))
case("BatchNorm", IMAGE, fix_gamma=False, axis=2, momentum=0.7)
case("BatchNorm", IMAGE, fix_gamma=False, use_global_stats=True)
forward("BatchNorm _contrib_BatchNormWithReLU", IMAGE)
forward("_contrib_SyncBatchNorm", IMAGE, key="key", fix_gamma=False)
case("LayerNorm InstanceNorm L2Normalization", IMAGE)
case("GroupNorm", IMAGE, num_groups=2)
case("LRN", IMAGE, nsize=3, alpha=0.5)
case("LRN", (1, 6, 2, 3), nsize=5, alpha=0.5, beta=0.6, knorm=1)
forward("_image_to_tensor", whole(0, 256, 4, 5, 3), dtypes={"a": "uint8"})
forward("_image_normalize", (3, 4, 5), mean=(1, 2, 3), std=(2, 3, 4))

family("losses")
case("SoftmaxOutput", (5, 4), whole(0, 4, 5), use_ignore=True, ignore_label=1, gradients="a")
case("SoftmaxOutput", S, whole(0, 3, 2, 4), multi_output=True, normalization="valid", gradients="a")
for name in ("Linear", "MAE", "Logistic"):
    case(f"{name}RegressionOutput", S, S, grad_scale=2, gradients="a")
case("MakeLoss", S, normalization="valid", grad_scale=3)
for linear in (False, True):
    margins = {"margin": 0.7, "regularization_coefficient": 1.5, "use_linear": linear}
    case("SVMOutput", (5, 4), whole(0, 4, 5), gradients="a", **margins)
case("softmax_cross_entropy", (5, 4), whole(0, 4, 5), gradients="a")
case("CTCLoss", (6, 3, 5), [[1, 1, 2], [4, 0, 0], [2, 3, 0]], gradients="a")
case("CTCLoss", (6, 2, 5), [[0, 3, -1], [2, 2, 1]], blank_label="last", gradients="a")
case("CTCLoss", (6, 2, 5), [[1, 2], [3, 3]], None, [1, 2], use_label_lengths=True, gradients="a")
LENGTHS = {"use_data_lengths": True, "use_label_lengths": True}
forward("CTCLoss", (6, 2, 5), [[1, 2], [3, 3]], [4, 2], [2, 2], **LENGTHS)

family("sequences")
case("SequenceMask SequenceLast SequenceReverse", S)
case("SequenceLast SequenceReverse", (4, 3, 2), [1, 4, 2], use_sequence_length=True, gradients="a")
case("SequenceLast", S, [1, 2], use_sequence_length=True, axis=1, gradients="a")
case("SequenceMask", S, [1, 2], use_sequence_length=True, axis=1, value=7, gradients="a")
for mode, layers, both in [("lstm", 1, 0), ("gru", 1, 0), ("rnn_tanh", 1, 1), ("rnn_relu", 2, 0)]:
    cells = {"mode": mode, "bidirectional": both, "state_outputs": True, "between": (-0.6, 0.6)}
    case("RNN", (2, 2, 4), state_size=3, num_layers=layers, **cells)
forward("RNN", (3, 2, 4), state_size=3, num_layers=2, mode="gru", bidirectional=True)
PROJECTED = {"mode": "lstm", "projection_size": 2, "state_outputs": True, "bidirectional": True}
forward("RNN", (2, 2, 3), (512,), (4, 2, 2), (4, 2, 4), state_size=4, num_layers=2, **PROJECTED)

family("resizing")
case("UpSampling", (1, 2, 2, 3), (1, 1, 4, 6), scale=2, sample_type="nearest")
case(
    "UpSampling", (1, 2, 2, 3), (1, 2, 4, 6), scale=2, sample_type="nearest", multi_input_mode="sum"
)
for scale in (2, 3):
    size = 2 * scale - scale % 2
    case("UpSampling", IMAGE, (4, 1, size, size), scale=scale, sample_type="bilinear", num_filter=4)
case("Crop", IMAGE, h_w=(3, 2), offset=(1, 2))
case("Crop", IMAGE, (1, 1, 4, 3), center_crop=True, gradients="a")
for size in (1, (7, 3), (3, 4), 9):
    case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=size)
for corners in (True, False):
    case("_contrib_BilinearResize2D", IMAGE, height=10, width=4, align_corners=corners)
for mode in ("size", "odd_scale"):
    case("_contrib_BilinearResize2D", IMAGE, scale_height=1.5, scale_width=2, mode=mode)
for mode in ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up"):
    case("_contrib_BilinearResize2D", IMAGE, mode=mode)
case("_contrib_BilinearResize2D", IMAGE, (2, 4, 3, 9), mode="like")
case("BilinearSampler", IMAGE, (2, 2, 3, 5), between=(-1.3, 1.3))
case("GridGenerator", (2, 6), transform_type="affine", target_shape=(3, 4))
case("GridGenerator", (2, 2, 3, 4), transform_type="warp")
AFFINE = {"transform_type": "affine", "sampler_type": "bilinear", "between": (-0.3, 0.3)}
case("SpatialTransformer", IMAGE, (2, 6), target_shape=(3, 4), **AFFINE)
DEFORMED = {"num_filter": 4, "num_group": 2, "num_deformable_group": 2, **SLIDING}
case("_contrib_DeformableConvolution", IMAGE, (2, 24, 4, 4), **DEFORMED)
forward("_contrib_ModulatedDeformableConvolution", IMAGE, (2, 24, 4, 4), (2, 12, 4, 4), **DEFORMED)

family("detection")


def detections(rng):
    columns = [rng.randint(0, 3, (2, 30, 1)), rng.rand(2, 30, 1), boxes(2, 30)(rng)]
    return np.concatenate(columns, -1)


def objects(rng):
    labels = np.concatenate([rng.randint(0, 3, (3, 4, 1)), boxes(3, 4)(rng)], -1)
    labels[1, 2:] = labels[2] = -1
    return labels


case("_contrib_box_nms", detections)
case("_contrib_box_nms", detections, id_index=0, background_id=1, topk=12, overlap_thresh=0.3)
case("_contrib_box_nms", detections, id_index=0, force_suppress=True, valid_thresh=0.4)
forward("_contrib_box_nms", detections, in_format="center")
forward("_contrib_box_nms", detections, out_format="center")
forward("_contrib_box_iou", boxes(2, 3), boxes(4))
forward("_contrib_box_iou", boxes(3), boxes(4), format="center")
forward("_contrib_bipartite_matching", S, threshold=0.1)
forward("_contrib_bipartite_matching", S, threshold=1, is_ascend=True)
MATCHES = (whole(-1, 2, 2, 5), whole(0, 3, 2, 5), boxes(2, 5), boxes(2, 3))
forward("_contrib_box_encode", *MATCHES, (4,), [0.1, 0.1, 0.2, 0.2])
forward("_contrib_box_decode", (2, 5, 4), boxes(1, 5), std0=0.1, std3=0.2, clip=1, format="corner")
forward("_contrib_MultiBoxPrior", IMAGE, sizes=(0.2, 0.5), ratios=(2, 1, 0.5), clip=True)
forward("_contrib_MultiBoxPrior", IMAGE, steps=(0.1, 0.2), offsets=(0.3, 0.6))
forward("_contrib_MultiBoxTarget", boxes(1, 40), objects, (3, 4, 40))
MINING = {"negative_mining_ratio": 1.5, "overlap_threshold": 0.65}
forward("_contrib_MultiBoxTarget", boxes(1, 40), objects, (3, 4, 40), **MINING)
for settings in ({}, {"threshold": 0.7, "nms_topk": 9}, {"force_suppress": True, "clip": False}):
    forward(
        "_contrib_MultiBoxDetection", (2, 4, 30), (2, 120), boxes(1, 30), between=(0, 1), **settings
    )
RPN = {"scales": (2, 4), "rpn_post_nms_top_n": 40, "output_score": True, "between": (0, 0.5)}
forward("_contrib_Proposal", (1, 12, 5, 6), (1, 24, 5, 6), [[70, 96, 1.5]], **RPN)
forward("_contrib_MultiProposal", (2, 12, 5, 6), (2, 24, 5, 6), [[80, 96, 1]] * 2, **RPN)
ROIS = [[0, 1, 2, 9, 12], [1, 0.4, 0.7, 3.3, 4.9], [1, -3, 6, 14, 19], [0, 4, 4, 4, 4]]
POOLED = {"pooled_size": (2, 2), "spatial_scale": 0.5, "gradients": "a"}
case("ROIPooling _contrib_ROIAlign", IMAGE, ROIS, **POOLED)
case("_contrib_ROIAlign", IMAGE, ROIS[:3], aligned=True, **POOLED)
case("_contrib_ROIAlign", IMAGE, ROIS, sample_ratio=2, **POOLED)
case("_contrib_ROIAlign", (2, 8, 7, 6), ROIS, position_sensitive=True, **POOLED)
SENSITIVE = {"spatial_scale": 0.5, "output_dim": 2, "pooled_size": 3, "group_size": 2}
case("_contrib_PSROIPooling", (2, 8, 7, 6), ROIS, gradients="a", **SENSITIVE)

family("images")
PICTURE, COLOURS, BYTES = whole(0, 256, 5, 7, 3), (0, 255), {"a": "uint8"}
case("_image_crop", (2, 5, 7, 3), x=1, y=2, width=4, height=2)
# MXNet leaves the middle of an odd side unwritten.
forward("_image_flip_left_right _image_flip_top_bottom", whole(0, 256, 4, 6, 3), dtypes=BYTES)
for method in range(5):
    forward("_image_resize", (6, 8, 1), between=COLOURS, size=(3, 4), interp=method)
forward("_image_resize", (2, 4, 5, 1), between=COLOURS, size=7, keep_ratio=True)
forward("_image_resize", PICTURE, dtypes=BYTES, size=3, interp=0)
for types in (None, BYTES):
    for op in ("_image_random_brightness", "_image_random_contrast"):
        forward(op, PICTURE, dtypes=types, min_factor=1.375, max_factor=1.375)
    forward("_image_adjust_lighting", PICTURE, dtypes=types, alpha=(1, 0.5, -2))
forward("_image_random_hue", (3, 4, 3), between=(50, 255), min_factor=0.8, max_factor=0.8)
forward("_image_random_lighting", PICTURE, alpha_std=0)

family("statistics")
SPECIAL = [0, -1.5, np.nan, np.inf, -np.inf]
for dtype in ("float16", "float32"):
    eager("_contrib_isnan _contrib_isinf _contrib_isfinite", SPECIAL, dtypes={"a": dtype})
eager("_contrib_isnan _contrib_isfinite", [1, 2], dtypes={"a": "int32"})
eager("_contrib_allclose", SPECIAL, SPECIAL)
eager("_contrib_allclose", SPECIAL, SPECIAL, equal_nan=False)
eager("_contrib_allclose", [1, 5], [2, 5], rtol=0.6)
eager("_contrib_allclose", [2, 5], [1, 5], rtol=0.6)
eager("_contrib_allclose", [1, 5], [2, 5], atol=1, dtypes={"a": "int32", "b": "int32"})
for values in (S, [1, np.inf], [np.nan]):
    forward("all_finite", values)
    forward("multi_all_finite", (3,), values, num_arrays=2)
forward("_histogram", (50,), bin_cnt=7, range=(-1.5, 1))
forward("_histogram", whole(-1, 7, 5, 8), [0, 1, 3, 4.5, 5])
eager("histogram", whole(-1, 7, 30), bins=5, range=(0, 5))
eager("histogram", [0, 1, 2], bins=2, range=(1, 1))
eager("histogram", S, bins=3)
eager("onehot_encode", [0, 2, 1], (3, 4))
for flags in ([0, 2, -1], [0, 0, 0]):
    eager("_contrib_boolean_mask", (3, 2), flags)
eager("one_hot", [0, 1], depth=0)
eager("repeat", S, repeats=0)
eager("broadcast_like", (1, 2), (3, 2), lhs_axes=(0,))

family("factorizations")


def definite(rng):
    x = rng.uniform(-1, 1, (2, 3, 3))
    return x @ x.transpose(0, 2, 1) + np.eye(3)


def triangular(lower):
    return lambda rng: (np.tril if lower else np.triu)(definite(rng))


for lower in (True, False):
    case("_linalg_potrf", definite, lower=lower)
    case("_linalg_potri", triangular(lower), lower=lower)
    case("_linalg_extracttrian", (2, 4, 4), lower=lower)
    case("_linalg_maketrian", (2, 6), lower=lower)
for lower, right, turn in [(1, 0, 0), (1, 1, 0), (0, 0, 1), (0, 1, 1)]:
    sides = {"lower": lower, "rightside": right, "transpose": turn}
    case("_linalg_trsm", definite, (2, 4, 3) if right else S, alpha=2, **sides)
for offset in (-1, 2):
    case("_linalg_extracttrian", (4, 4), offset=offset)
    case("_linalg_maketrian", (3,), offset=offset)
case("_linalg_inverse _linalg_det _linalg_slogdet", (2, 3, 3))
case("_linalg_det", [[1, 2], [2, 4]])
forward("_linalg_slogdet", [[1, 2], [2, 4]])
case("_linalg_gelqf", S)
case("_linalg_syevd", definite)
eager("diag", (2, 3), k=3)

family("densities")
for logarithm in (False, True):
    POSITIVE = {"between": (0.2, 0.9), "is_log": logarithm}
    case("random_pdf_uniform", (2, 3), [0, 0.1], [1, 3], **POSITIVE)
    case("random_pdf_normal random_pdf_gamma", (2, 3), (2,), (2,), **POSITIVE)
    case("random_pdf_exponential", S, (2, 3), **POSITIVE)
    case("random_pdf_poisson", whole(0, 5, 2, 3), (2,), **POSITIVE)
    for name in ("negative_binomial", "generalized_negative_binomial"):
        case(f"random_pdf_{name}", whole(0, 5, 2, 3), (2,), (2,), **POSITIVE)
    case("random_pdf_dirichlet", S, (2, 4), **POSITIVE)

family("correlation")
case("Correlation", (2, 2, 4, 5), (2, 2, 4, 5))
for multiply in (True, False):
    SPARSE = {"max_displacement": 3, "stride1": 2, "stride2": 2, "is_multiply": multiply}
    case("Correlation", (1, 2, 7, 8), (1, 2, 7, 8), kernel_size=3, pad_size=2, **SPARSE)

family("refusals")
for shape in [(1, 0, 2, 2), (1, 4, 0, 2), (0, 4, 2, 2)]:
    case("depth_to_space space_to_depth", shape, block_size=2, refused="cannot be empty")
case("depth_to_space space_to_depth", (1, 3, 3, 2), block_size=2, refused="fill blocks")
case("depth_to_space space_to_depth", (1, 4, 2, 2), block_size=0, refused="above 0")
case("broadcast_like", (1, 2), (3, 2), lhs_axes=(), rhs_axes=(), refused="cannot be empty")
case("gather_nd", S, [[0, 1], [0, 3]], refused="index 3.0 is out of range for axis 1, of size 3")
case("gather_nd", S, [[0, -3], [0, 1]], refused="index -3.0 is out of range for axis 0")
for index in (2, -1):
    case("take", S, [0, index], mode="raise", refused="out of range")
case("reshape_like", (2, 3), (6,), lhs_end=5, refused="not all in shape")
case("squeeze", (1, 3), axis=(0, 0), refused="twice")
case("_contrib_allclose", (2,), (1,), refused="must have shape")
case("multi_all_finite", S, S, refused="num_arrays is 1")
case("histogram", S, bins=2, range=(2, 1), refused="the lower first")
case("histogram", S, bins=[0, 1], refused="edges as NDArray")
case("onehot_encode", [0, 1], (3, 3), refused="cannot write shape")
case("_contrib_boolean_mask", (3, 2), [0, 1], refused="one flag for each slice")
case("Correlation", IMAGE, IMAGE, kernel_size=2, refused="must be odd")
case("Correlation", IMAGE, IMAGE, max_displacement=3, refused="cannot hold a patch")
case("_linalg_inverse _linalg_det _linalg_sumlogdiag", (2, 3), refused="square matrices")
case("_linalg_trmm _linalg_trsm", (2, 3), (3, 3), refused="square matrices")
case("_linalg_maketrian", (2,), refused="do not fill a triangle")
case("_linalg_inverse", [[1, 2], [2, 4]], refused="singular")
case("_linalg_potrf", [[1, 2], [2, 1]], refused="not positive definite")

"""Backends: which nodes of a symbol go to an inference engine."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from refold.errors import Error
from refold.mx.compat.messages import require_known
from refold.mx.graph.missing import Missing
from refold.mx.graph.nodes import Net, SymbolNode
from refold.mx.graph.partitions import (
    BACKEND,
    LEFT_OUT,
    PRECISION,
    REGION,
    TENSORRT,
    Precision,
    region_of,
)
from refold.mx.ops.attributes import read
from refold.onnx.engine.partition import partition

# Given an operator's name and its typed attributes: why it is left out, or None to take it.
Refusal: TypeAlias = Callable[[str, Mapping[str, Any]], str | None]

_ALWAYS_IN_TENSORRT = {
    "_copy", "clip", "elemwise_add", "elemwise_sub", "elemwise_mul", "Flatten", "Pad", "relu",
    "rsqrt", "SoftmaxOutput",
}  # fmt: skip

# Shapes are not known yet, so these go by how their names begin.
# Anything else that proves not to export when the symbol is bound runs natively too.
_NEVER_EXPORTED = (
    "CTCLoss", "Custom", "ROIPooling", "gamma", "gammaln", "_contrib_bipartite_matching",
    "_contrib_box_nms", "_contrib_MultiBoxDetection", "_contrib_MultiBoxTarget",
    "_contrib_Proposal", "_contrib_PSROIPooling", "_contrib_ROIAlign", "_shuffle",
    "_random_", "_sample_",
)  # fmt: skip


def _tensorrt_refusal(operator: str, attributes: Mapping[str, Any]) -> str | None:
    """Returns why TensorRT does not take a node, or None for the operators that MXNet gives to
    it."""
    get = attributes.get
    needs: dict[str, bool] = {}
    channels_first = {"channels first": not (get("layout") or "").endswith("C")}
    match operator:
        case "FullyConnected":
            needs = {"a bias": not get("no_bias")}
        case "Convolution" | "Deconvolution":
            needs = channels_first
        case "Pooling":
            needs = channels_first | {"max or avg": get("pool_type") in ("max", "avg")}
            if not get("global_pool"):
                unpadded = get("pool_type") != "avg" or get("count_include_pad") is False
                needs["pooling_convention='valid'"] = get("pooling_convention") == "valid"
                needs["count_include_pad=False"] = unpadded
        case "Concat":
            needs = {"an axis other than 0": get("dim") != 0}
        case "BatchNorm":
            needs = {"axis=1": get("axis") == 1}
        case "Dropout":
            needs = {"mode='training'": get("mode") == "training", "no axes": not get("axes")}
        case "Activation":
            needs = {"relu, tanh or sigmoid": get("act_type") in ("relu", "tanh", "sigmoid")}
        case _ if operator not in _ALWAYS_IN_TENSORRT:
            return f"TensorRT takes {operator} only with all_operators=True"
    unmet = [need for need, met in needs.items() if not met]
    return f"TensorRT takes {operator} only with {' and '.join(unmet)}" if unmet else None


def _export_refusal(operator: str, attributes: Mapping[str, Any]) -> str | None:
    if operator == "Dropout" and attributes["mode"] == "always":
        return "Dropout with mode='always' is random"
    return f"{operator} has no form in ONNX" if operator.startswith(_NEVER_EXPORTED) else None


_BACKENDS: dict[str, Refusal] = {TENSORRT: _tensorrt_refusal, "ONNXRuntime": _export_refusal}


def register_backend(name: str, refusal: Refusal) -> None:
    """Adds a backend for `get_backend_symbol` and `optimize_for`. `refusal(operator, attributes)`
    returns None to take a node, or the reason for leaving it out."""
    if not (isinstance(name, str) and name and callable(refusal)):
        raise Error("register_backend takes a name and a function")
    if _BACKENDS.get(name) in (_tensorrt_refusal, _export_refusal):
        raise Error(f"backend {name!r} is built in; choose another name")
    _BACKENDS[name] = refusal


def partitioned(net: Net, backend: str, options: Mapping[str, str]) -> Net:
    """Returns a copy of the net with new regions. Nodes that are in a region already stay there."""
    require_known([backend], _BACKENDS, "backend")
    require_known(options, ["all_operators", "precision"], "backend option")
    marks = {BACKEND: backend}
    if "precision" in options:
        marks[PRECISION] = read(Precision, options["precision"], "precision")
    widened = read(bool, options.get("all_operators", "False"), "all_operators")
    refusals = [_export_refusal] if widened else [_BACKENDS[backend], _export_refusal]

    def reason(node: SymbolNode) -> str | None:
        assert node.op is not None
        if isinstance(node.op, Missing):
            return f"Refold does not have {node.op.name}"
        for refusal in refusals:
            if (given := refusal(node.op.name, dict(vars(node.settings)))) is not None:
                if not (isinstance(given, str) and given):
                    raise Error(f"backend {backend!r} must return None or a reason, not {given!r}")
                return given
        return None

    net = net.copy({})
    reasons = {node: reason(node) for node in net.nodes if node.op and not region_of(node)}
    taken = {node for node, given in reasons.items() if given is None}
    used = set(map(region_of, net.nodes))
    names = (name for n in itertools.count() if (name := f"{backend}{n}") not in used)
    for group in partition(net.nodes, lambda n: [x.node for x in n.inputs], taken.__contains__):
        if len(group) > 1:
            region = {REGION: next(names), **marks}
            for node in group:
                node.attrs.pop(LEFT_OUT, None)
                node.attrs.update(region)
        elif group[0] in reasons:
            alone = "no neighbour can share a region with it"
            group[0].attrs[LEFT_OUT] = reasons[group[0]] or alone
    return net

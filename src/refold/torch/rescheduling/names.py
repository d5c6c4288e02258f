"""Names for tensors and operators that a user can find in their model."""

import re

from torch.fx import GraphModule, Node

from refold.torch.internals import source_of

_TABLES = "_(?:modules|parameters|buffers)"
_MEMBER = re.compile(rf"\.(?:{_TABLES}|__dict__\['{_TABLES}'\])\['([^']*)'\]")
_ROOT = re.compile(r"^[LG]\['(?:self|fn)'\]\.?|^[LG]\['([^']*)'\]")


def input_names(graph: GraphModule) -> list[str]:
    """Names each argument of a graph of Dynamo's by its path in the model."""
    inputs = graph.graph.find_nodes(op="placeholder")
    return [_path(source_of(node) or node.name) for node in inputs]


def name_of(node: Node) -> str:
    """Names a node by its module and its operator, as in `layers.0.conv/convolution_3`."""
    if "refold_name" in node.meta:
        return str(node.meta["refold_name"])
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, _ in modules.values() if not path.startswith("G['__import_")]
    innermost = list(map(_path, paths[-1:]))
    return "/".join(filter(None, [*innermost, node.name]))


def _path(source: str) -> str:
    return _ROOT.sub(lambda root: root[1] or "", _MEMBER.sub(r".\1", source))

"""Every call that the backend would make in place gives the bits of the call that it replaces."""

import torch
from torch.fx import Graph, Node

from refold.torch.rescheduling.operators import _ROW_BY_ROW, in_place, is_pointwise

NUMBERS = {"Scalar": 0.7, "number": 0.7, "float": 0.7, "int": 1, "bool": False}


def sample_call(op):
    """A node with made-up arguments, and their values."""
    graph, values, args = Graph(), {}, []
    for argument in op._schema.arguments:
        kind = str(argument.type)
        if kind == "Tensor":
            args.append(graph.placeholder(argument.name))
            is_mask = argument.name in ("mask", "condition")
            values[args[-1]] = torch.rand(67, 301) > 0.5 if is_mask else torch.rand(67, 301)
        elif not argument.has_default_value():
            args.append(torch.float32 if argument.name == "input_dtype" else NUMBERS.get(kind))
    return graph.call_function(op, tuple(args)), values


def run(call, values):
    args, kwargs = torch.fx.node.map_arg((call.args, call.kwargs), values.__getitem__)
    return call.target(*args, **kwargs)


def test_in_place_calls_agree_with_their_operators():
    checked = set()
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        family, _, overload = rest.partition(".")
        if namespace != "aten":
            continue
        op = getattr(getattr(torch.ops.aten, family), overload or "default")
        if op._schema.is_mutable or op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            continue  # neither is ever in a traced graph
        node, values = sample_call(op)
        if not is_pointwise(node) and op.overloadpacket not in _ROW_BY_ROW:
            continue
        try:
            node.meta["val"] = expected = run(node, values)
        except (RuntimeError, NotImplementedError):  # it wants integers, or other numbers
            continue
        for operand in [x for x in node.args if isinstance(x, Node)]:
            alike = getattr(expected, "dtype", None) == values[operand].dtype
            if alike and (call := in_place(node, operand)):
                copies = {x: value.clone() for x, value in values.items()}
                assert run(call, copies).data_ptr() == copies[operand].data_ptr(), name
                torch.testing.assert_close(
                    copies[operand], expected, rtol=0, atol=0, equal_nan=True, msg=name
                )
                checked.add(family)
    assert checked > {"add", "relu", "threshold_backward", "gelu", "_softmax", "where"}

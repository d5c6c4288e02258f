"""Edits to the joint graph that give the planner more freedom, the same under every setting.

A replacement takes over the traced value of its node, so that its views are still known as such.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.joint import JointGraph, is_view
from refold.torch.rescheduling.operators import mutated_by
from refold.torch.rescheduling.values import layout_of, own_bytes, storage_of, tensors_in, value_of

aten = torch.ops.aten

CHEAP_SNAPSHOT = 2**20  # bytes


def rewrite(joint: JointGraph) -> JointGraph:
    if joint.trains:
        _split_dropout(joint)
        _fuse_cross_entropy(joint)
        _add_embeddings_by_row(joint)
        _let_tangents_be_absent(joint)
        _snapshot_states(joint)
        _keep_lstm_workspaces(joint)
    return joint


def _split_dropout(joint: JointGraph) -> None:
    """Only the mask is random. Once it is drawn, the result can be recomputed like any other."""
    for node in _calls(joint, aten.native_dropout.default):
        x, drop, trains = node.args
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if trains is not False and isinstance(drop, float) and 0 < drop < 1 and len(parts) == 2:
            node.prepend(parts[1])
            mask = _replace(parts[1], kernels.draw_mask, x, drop)
            _replace(parts[0], kernels.apply_mask, x, mask, 1 / (1 - drop))
            joint.graph.erase_node(node)
    for node in _calls(joint, aten.native_dropout_backward.default):
        if layout_of(value_of(node)) == layout_of(value_of(node.all_input_nodes[0])):
            _replace(node, kernels.apply_mask, *node.args)  # which can work in place


def _fuse_cross_entropy(joint: JointGraph) -> None:
    """Makes the gradient of cross entropy need one tensor the size of the logits. With three, it
    would set the floor of most language models."""
    for node in _calls(joint, aten._log_softmax_backward_data.default):
        picked, log_probabilities, axis, dtype = node.args
        result = value_of(node)
        if (
            _is_only_for_one_reader(picked, aten.nll_loss_backward.default)
            and result.ndim == 2
            and axis in (1, -1)
            and dtype == value_of(picked).dtype == result.dtype
        ):
            upstream, _, *loss = picked.args
            _replace(node, kernels.cross_entropy_gradient, log_probabilities, upstream, *loss)
            joint.graph.erase_node(picked)


def _add_embeddings_by_row(joint: JointGraph) -> None:
    """The gradient of a table that is also the output layer, or is looked up twice, is a sum. Only
    the rows that were looked up need adding, and no second array the size of the table."""
    for node in _calls(joint, aten.add.Tensor):
        if node.kwargs:
            continue
        for total, term in node.args, node.args[::-1]:
            if _is_only_for_one_reader(term, aten.embedding_dense_backward.default):
                rows, indices, _, padding, by_frequency = term.args
                result = value_of(node)
                if (
                    isinstance(total, Node)
                    and total is not term
                    and layout_of(value_of(total)) == layout_of(result) == layout_of(value_of(term))
                    and result.itemsize > 2  # 16 bits are too few to sum in
                    and not by_frequency
                ):
                    _replace(node, kernels.add_rows, total, rows, indices, padding)
                    joint.graph.erase_node(term)
                    break


def _let_tangents_be_absent(joint: JointGraph) -> None:
    """A model that returns its loss often returns what led to it too, such as logits or a cache.
    Their gradients are only added to what comes from the loss, and usually there are none."""
    tangents = {node: value_of(node) for node in joint.tangents}
    if not joint.has_fixed_shapes or not any(x.numel() == 1 for x in tangents.values()):
        return
    for tangent, like in tangents.items():
        if like.numel() <= 1 or len(tangent.users) != 1:
            continue
        (total,) = tangent.users
        others = [x for x in total.all_input_nodes if x not in tangents]
        if total.target is aten.add.Tensor and not total.kwargs and len(others) == 1:
            values = like, value_of(others[0]), value_of(total)
            if len({(x.shape, x.dtype) for x in values}) == 1:
                _replace(total, kernels.add_if_given, others[0], tangent, values[2].stride())
                joint.optional_tangents.add(tangent)


def _snapshot_states(joint: JointGraph) -> None:
    """Readers of an input that the step updates get a copy, so they can run after the update.

    Copying a large one is worth it only for a reader that has no other choice.
    """
    updated = {storage_of(value_of(x)) for node in joint.graph.nodes for x in mutated_by(node)}
    backward = joint.find_backward()
    states = [x for x in joint.primals if updated & set(map(storage_of, tensors_in(value_of(x))))]
    for state in states:
        views = [x for x in state.users if x.target is operator.getitem or is_view(x)]
        states += views
        readers = {
            user
            for user in state.users
            if user not in views
            and state not in mutated_by(user)
            and user.op != "output"
            and (user in backward or own_bytes(value_of(state)) <= CHEAP_SNAPSHOT)
        }
        if readers:
            with joint.graph.inserting_before(min(readers)):
                snapshot = joint.graph.call_function(aten.clone.default, (state,), name="snapshot")
            snapshot.meta["val"] = value_of(state).clone()
            state.replace_all_uses_with(snapshot, readers.__contains__)


def _keep_lstm_workspaces(joint: JointGraph) -> None:
    for node in _calls(joint, aten.mkldnn_rnn_layer.default):
        _replace(node, kernels.lstm_layer, *node.args)


def _calls(joint: JointGraph, target: Callable[..., Any]) -> list[Node]:
    return list(joint.graph.find_nodes(op="call_function", target=target))


def _is_only_for_one_reader(node: object, target: Callable[..., Any]) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.target is target and len(node.users) == 1


def _replace(node: Node, target: Callable[..., Any], *args: Any) -> Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    return new

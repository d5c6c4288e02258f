"""Graphs, indices, the verifier and simplification."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold import Error
from refold.ir import composites, elementwise, views
from refold.ir.dtypes import FLOAT32
from refold.ir.graph import Graph, Origin, Stage, origin_scope, parameter, trace
from refold.ir.index import ZERO, Variable, flatten, unflatten
from refold.ir.types import TensorType
from refold.ir.verify import verify
from refold.passes.decompose import decompose
from refold.passes.simplify import simplify
from refold.runtime.reference import evaluate
from refold.train.differentiate import differentiate

MATRIX = TensorType((2, 3), FLOAT32)


def operations(graph):
    return [node.op.name for node in graph.nodes]


def test_a_graph_prints_a_line_for_each_node():
    x = parameter("x", MATRIX)
    with origin_scope(Origin("layer")):
        y = elementwise.exp(x) * 2
    assert str(Graph((x,), (y,))).splitlines() == [
        "%0: f32[2,3]  # 'x'",
        "%1: f32[2,3] = exp %0  # 'layer'",
        "%2: f32[2,3] = Fill(2.0)  # 'layer'",
        "%3: f32[2,3] = multiply %1 %2  # 'layer'",
        "return %3",
    ]


def test_a_type_error_names_the_primitive_and_its_inputs():
    with pytest.raises(Error, match=r"Reshape\(f32\[2,3\]\): cannot be reshaped to \(7,\)"):
        views.reshape(parameter("x", MATRIX), (7,))


def test_the_verifier_catches_a_stray_parameter_and_a_read_of_the_future():
    x, stray = parameter("x", MATRIX), parameter("stray", MATRIX)
    with pytest.raises(Error, match="not among"):
        verify(Graph((x,), (x + stray,)))
    with origin_scope(Origin(stage=Stage.BACKWARD)):
        late = -x
    with pytest.raises(Error, match="comes before"):
        verify(Graph((x,), (-late,)))


def test_simplify_shares_duplicates_and_folds_constants():
    def function(x):
        two = elementwise.sqrt(views.full_like(x, 4))
        return (elementwise.exp(x) + elementwise.exp(x * 1)) * (two + 1)

    graph = simplify(trace(function, MATRIX))
    assert operations(graph) == ["exp", "add", "Fill", "multiply"]
    assert graph.nodes[2].op.value == 3


def test_a_split_of_a_concatenation_cancels():
    def function(a, b):
        return composites.Split(1, (3, 3)).apply(views.concat([a, b], 1))

    graph = simplify(decompose(trace(function, MATRIX, MATRIX)))
    assert graph.results == graph.parameters


def test_nothing_recurses_over_a_long_chain():
    x = y = parameter("x", TensorType((1,), FLOAT32))
    for _ in range(5000):
        y = -y
    graph = Graph((x,), tuple(differentiate(Graph((x,), (y,)), [y], [x])))
    assert evaluate(simplify(graph), [np.array([3], "float32")])[0] == 3


VARIABLES = Variable("a", 6), Variable("b", 4), Variable("c", 3)
expressions = st.recursive(
    st.integers(0, 2).map(lambda n: lambda values: values[n]),
    lambda inner: st.one_of(
        st.builds(lambda f, g: lambda v: f(v) + g(v), inner, inner),
        st.builds(lambda f, n: lambda v: f(v) + n, inner, st.integers(-9, 9)),
        st.builds(lambda f, n: lambda v: f(v) * n, inner, st.sampled_from([-3, -1, 2, 3, 4, 12])),
        st.builds(lambda f, n: lambda v: f(v) // n, inner, st.sampled_from([2, 3, 4, 6, 12])),
        st.builds(lambda f, n: lambda v: f(v) % n, inner, st.sampled_from([2, 3, 4, 6, 12])),
    ),
    max_leaves=10,
)


@settings(max_examples=200)
@given(expressions)
def test_simplified_indices_keep_their_values_and_bounds(expression):
    index = expression([variable.index for variable in VARIABLES])
    for point in itertools.product(*[range(variable.extent) for variable in VARIABLES]):
        value = index.substitute({v: ZERO + at for v, at in zip(VARIABLES, point, strict=True)})
        assert index.low <= value.constant == expression(point) <= index.high


@pytest.mark.parametrize("shape", [(4, 5, 6), (2, 1, 3, 4, 5), (120,), (3, 5, 2, 4)])
def test_unflattening_cancels_against_flattening(shape):
    offset = Variable("tile", 10).index * 12 + Variable("row", 12).index
    assert flatten(unflatten(offset, shape), shape) == offset

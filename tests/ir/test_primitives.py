"""Every primitive on each runtime against the reference, and its gradient against differences."""

import numpy as np
import pytest
from native import assert_matches_reference, draw, draw_heads, floats_of, reference_gradients
from samples import SAMPLES

from refold.ir.attention import AttentionGradient, PlainAttentionGradient
from refold.ir.composites import StopGradient, WithGradient
from refold.ir.contractions import LowRankMatMul
from refold.ir.fused import Fused
from refold.ir.graph import Parameter, Primitive
from refold.ir.masked import MaskedContraction, Merge, Unsliced
from refold.ir.paging import PageGroups, PageIn, PageRows
from refold.ir.recurrence import LoopGradient
from refold.ir.views import StoredConcat
from refold.runtime.reference import evaluate

CASES = [pytest.param(s, dtype, id=f"{s.name}-{dtype}") for s in SAMPLES for dtype in s.dtypes]
DIFFERENTIABLE = [pytest.param(s, id=s.name) for s in SAMPLES if "float32" in s.dtypes]


def arguments_for(sample, graph, rng):
    return [draw(rng, value.type, sample.low, 1.5) for value in graph.parameters]


def descendants(base):
    return {c for child in base.__subclasses__() for c in (child, *descendants(child))}


def test_every_primitive_has_a_sample():
    declared = {
        kind
        for kind in descendants(Primitive)
        if kind.__module__.startswith("refold.ir")
        and not kind.__subclasses__()
        and kind.__module__ not in ("refold.ir.losses", "refold.ir.quantised")  # tested apart
    }
    sampled = {type(node.op) for s in SAMPLES for node in s.graph(s.dtypes[0]).nodes}
    made_by_passes = {AttentionGradient, LowRankMatMul, MaskedContraction, Merge, Unsliced}
    made_by_passes |= {LoopGradient, PlainAttentionGradient, PageGroups, PageIn, PageRows}
    made_by_passes |= {StoredConcat}
    # Loss heads and these composites have gradients that are not their derivatives, on purpose.
    assert declared - sampled - made_by_passes == {
        Parameter,
        Fused,
        StopGradient,
        WithGradient,
    }


@pytest.mark.parametrize(("sample", "dtype"), CASES)
def test_native_matches_reference(sample, dtype, device):
    graph = sample.graph(dtype)
    arguments = arguments_for(sample, graph, np.random.default_rng(0))
    assert_matches_reference(graph, arguments, device=device)


@pytest.mark.parametrize("sample", [s for s in DIFFERENTIABLE if s.id != "casts"])
def test_gradient_matches_finite_differences(sample):
    rng, graph, step = np.random.default_rng(1), sample.graph("float64"), 1e-6
    arguments, heads = arguments_for(sample, graph, rng), draw_heads(rng, graph)

    def loss(position, change):
        moved = [x + change if i == position else x for i, x in enumerate(arguments)]
        results = evaluate(graph, [np.asarray(x) for x in moved])
        return sum((results[i] * h).sum() for i, h in zip(floats_of(results), heads, strict=True))

    gradients = reference_gradients(graph, arguments, heads)
    for position, gradient in zip(floats_of(arguments), gradients, strict=True):
        direction = rng.standard_normal(gradient.shape)
        slope = (loss(position, step * direction) - loss(position, -step * direction)) / (2 * step)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)

import html
import pickle
from itertools import pairwise

import pytest

import refold
from refold import mx
from refold.report.contents import Use
from refold.report.findings import Findings, format_setting, levels
from refold.report.page import render

BATCH, WIDTH, LAYERS = 4096, 32, 8


def planned(memory, name="fc", stream=True, **more):
    x = mx.sym.Variable("data")
    for layer in range(LAYERS):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, num_hidden=WIDTH, name=f"{name}{layer}"))
    more.setdefault("grad_req", dict.fromkeys(x.list_arguments()[1:], "write"))
    with refold.options(memory=memory, stream=stream):
        return x.plan(data=(BATCH, WIDTH), **more)


PLANS = {
    "kept": lambda: planned("keep"),
    "recomputed": lambda: planned("sublinear", stream=False),
    "streamed": lambda: planned("1.4MiB", joint=True),
    "accumulated": lambda: planned("keep", grad_req="add"),
    "inference": lambda: planned("auto", grad_req="null"),
}


@pytest.mark.parametrize("kind", PLANS)
def test_the_tensors_account_for_the_plan(kind):
    plan = PLANS[kind]()
    findings = Findings(plan)
    trace = findings.trace
    assert len(trace.nanoseconds) == len(plan.steps)
    outside = sum(x.size for x in trace.tensors if x.offset is None)
    assert outside == plan.peak_bytes - plan.arena_bytes
    assert 0.98 * plan.live_bytes <= max(levels(trace)) - outside <= plan.live_bytes
    for at in range(len(plan.steps)):
        alive = [x for x in trace.tensors if x.offset is not None and x.start <= at < x.stop]
        spans = sorted((x.offset, x.offset + x.size) for x in alive)
        assert all(a[1] <= b[0] for a, b in pairwise([*spans, (plan.arena_bytes, 0)]))
    ratio = sum(trace.nanoseconds) / sum(findings.kept.nanoseconds)
    assert ratio - 1 == pytest.approx(plan.extra_time, abs=1e-3)


def test_weights_are_told_from_inputs():
    split = Findings(planned("keep"), inputs={"data"}).split
    assert split["weights"] == LAYERS * (WIDTH + 1) * WIDTH * 4
    assert split["activations"] >= LAYERS * BATCH * WIDTH * 4


def test_repeats_and_loops_show():
    assert Use.RECOMPUTED in {x.use for x in Findings(PLANS["recomputed"]()).trace.tensors}
    streamed = PLANS["streamed"]()
    assert streamed.streamed
    inside = [x for x in Findings(streamed).trace.tensors if x.type and x.offset is not None]
    assert any(x.size < BATCH * WIDTH for x in inside)


def test_the_detail_survives_the_cache():
    plan = PLANS["recomputed"]()
    recalled = pickle.loads(pickle.dumps(plan))
    assert Findings(recalled).trace == Findings(plan).trace


def test_names_stay_text_in_the_page_and_in_a_notebook():
    plan = planned("keep", name='</script><img src="x">$title')
    page = render(Findings(plan), "<img>", "")
    assert "<img" not in page
    assert "&lt;img src=&quot;x&quot;&gt;$title" in page
    frame = plan._repr_html_()
    assert frame.count("<") == 2
    assert "<canvas" in html.unescape(frame)


@pytest.mark.parametrize(("size", "typed"), [(500 * 2**20, "500MiB"), (1_500_000_000, "1.5GB")])
def test_budgets_are_shown_as_typed(size, typed):
    assert format_setting(size) == typed

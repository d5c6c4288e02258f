"""Each case of `oracle/cases.py` against the answer that real MXNet gave to `make oracle`."""

import builtins
import json
from pathlib import Path

import numpy as np
import probe
import pytest
from cases import CASES, UNCOMPARED

from refold import mx
from refold.mx.ops.registry import OPERATORS

FOLDER = Path(probe.__file__).parent / "answers"
ANSWERS = dict(
    json.loads(line) for path in FOLDER.glob("*.jsonl") for line in path.read_text().splitlines()
)


def cases(refused=False, eager=False):
    chosen = [case for case in CASES if (bool(case.refused), case.eager) == (refused, eager)]
    return [pytest.param(case, id=case.name) for case in chosen]


def assert_as_recorded(actual, recorded, what):
    dtype, shape, values = recorded
    assert (actual.dtype, actual.shape) == (dtype, tuple(shape)), what
    np.testing.assert_allclose(actual.ravel(), values, rtol=2e-4, atol=2e-5, err_msg=what)


@pytest.mark.parametrize("case", cases())
def test_answer(case):
    expected = ANSWERS[case.name]
    names, arrays = probe.observe(mx, case)
    assert names == expected["names"]
    assert arrays.keys() == expected["arrays"].keys()
    for what, array in arrays.items():
        assert_as_recorded(array, expected["arrays"][what], what)
    arguments, states, _ = names
    if arguments == list(case.inputs) and not states:
        for number, array in enumerate(probe.call(mx, case)):
            assert_as_recorded(array, expected["arrays"][f"output {number}"], "through mx.nd")


@pytest.mark.parametrize("case", [each for each in cases() if each.values[0].gradients])
def test_answer_on_the_tape(case):
    symbol, executor = probe.bind(mx, case)  # for its arrays
    held = executor.arg_dict | executor.aux_dict
    wanted = [name for name, gradient in executor.grad_dict.items() if gradient is not None]
    for name in wanted:
        held[name].attach_grad()
    inputs = [held[x.name] for x in symbol.get_children()]
    with mx.autograd.record():
        outputs = probe.function(mx.nd, case.op)(*inputs, **case.settings)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    heads = [mx.nd.array(probe.drawn(case, "head", y.shape), dtype=y.dtype) for y in outputs]
    mx.autograd.backward(outputs, heads)
    found = {f"output {number}": y for number, y in enumerate(outputs)} | executor.aux_dict
    found |= {f"gradient of {name}": held[name].grad for name in wanted}
    for what, recorded in ANSWERS[case.name]["arrays"].items():
        assert_as_recorded(found[what].asnumpy(), recorded, what)


@pytest.mark.parametrize("case", cases(eager=True))
def test_answer_of_mx_nd(case):
    for array, recorded in zip(probe.call(mx, case), ANSWERS[case.name]["outputs"], strict=True):
        assert_as_recorded(array, recorded, case.name)


@pytest.mark.parametrize("case", cases(refused=True))
def test_refusal(case):
    with pytest.raises(mx.MXNetError, match=case.refused) as caught:
        probe.call(mx, case)
    assert isinstance(caught.value, getattr(builtins, ANSWERS[case.name]["raises"]))


def test_every_operator_of_mxnet_1_has_a_case():
    theirs = (FOLDER / "operators.txt").read_text().split()
    shared = {OPERATORS[name].name for name in theirs if name in OPERATORS}
    left = shared - {OPERATORS[c.op].name for c in CASES if c.op in OPERATORS and not c.refused}
    assert not {name for name in left if not name.startswith(UNCOMPARED)}

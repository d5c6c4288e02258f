"""Frozen weights reach a GPU from their files, or from the host's memory, as a step needs them."""

import copy
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from gguf_models import KINDS, write_gguf
from runtime.gpu.decoders import loss_and_gradient, ragged, stored, with_adapters
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_memory import allocations

import refold
from refold.codegen.triton.kernels import ring_bytes
from refold.compiler import function
from refold.ir.paging import PageIn
from refold.passes import paging
from refold.runtime.device_array import DeviceArray
from refold.runtime.gpu.paging import Ring
from refold.support.placeholders import File
from refold.torch import last_plan, load_pretrained, page_from_host, prepare, train_step


def test_adapters_on_4_bit_weights_and_ragged_rows_match_eager(place, tmp_path, monkeypatch):
    """In bfloat16. Eager's own distance from float32 is the measure."""
    path = write_gguf(tmp_path / "a.gguf", kind=KINDS.Q4_0)
    load = partial(hf.AutoModelForCausalLM.from_pretrained, tmp_path, gguf_file=path.name)
    narrow, exact = load(dtype=torch.bfloat16), with_adapters(load()).to(place)
    exact.load_state_dict({name: x.bfloat16() for name, x in exact.state_dict().items()})
    eager, ours = (with_adapters(x).to(place) for x in (narrow, stored(path)))
    prepare(ours, "400MiB")
    plans, real = [], function.recall_or_plan
    monkeypatch.setattr(function, "recall_or_plan", lambda *given: plans.append(0) or real(*given))
    for lengths in (67, 11), (20, 58):
        batch = ragged(lengths, place)
        (loss, gradient), (_, rounded), (true_loss, true) = (
            loss_and_gradient(x, batch) for x in (ours, eager, exact)
        )
        assert loss == pytest.approx(true_loss, rel=2e-3)
        assert (gradient - true).norm() < 2 * (rounded - true).norm() < 0.1 * true.norm()
    assert len(plans) == 1
    assert last_plan(ours).paged_bytes > 30_000
    assert not last_plan(ours).fallbacks


def test_a_budget_below_the_weights_holds(place, note_peak):
    on_a_gpu = place.type == "cuda"
    width, depth = (2048, 48) if on_a_gpu else (128, 8)
    layers = [nn.Linear(width, width, bias=False).requires_grad_(False) for _ in range(depth)]
    layers[-1].weight = layers[-2].weight
    eager = nn.Sequential(
        nn.Linear(4, width), *[x for y in layers for x in (y, nn.LayerNorm(width))]
    )
    ours, budget = page_from_host(copy.deepcopy(eager), place), depth * width * width * 2
    assert ours[-2].weight is ours[-4].weight
    mine, theirs = (torch.optim.SGD(x.parameters(), 0.1) for x in (ours, eager))
    step = train_step(ours, mine, budget, loss=lambda model, x: model(x).tanh().mean())
    peaks = []
    for _ in range(3):
        x = torch.randn(4, 4)
        (expected := eager(x).tanh().mean()).backward()
        theirs.step(), theirs.zero_grad()
        with allocations(place) as peak:
            loss = step(x.to(place))
        torch.testing.assert_close(loss.cpu(), expected, rtol=1e-3, atol=1e-5)
        peaks += peak
    measured = max(peaks) - (0 if on_a_gpu else ring_bytes(True))  # its pinned half is the host's
    note_peak(measured, step.plan)
    assert measured <= step.plan.peak_bytes <= budget < step.plan.paged_bytes
    torch.testing.assert_close(ours[0].weight.cpu(), eager[0].weight, rtol=1e-3, atol=1e-4)


def test_only_a_gpu_pages_from_the_host():
    with pytest.raises(refold.Error, match="to a GPU, not to cpu"):
        page_from_host(nn.Linear(2, 2), "cpu")


def test_only_the_chosen_experts_are_read(place, tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "GROUPS_BYTES", 2**16)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 1}
    torch.manual_seed(0)
    eager = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=6))
    eager.save_pretrained(tmp_path)
    monkeypatch.setattr("refold.torch.loading.weights.FEWEST_PAGED_BYTES", 2**14)
    ours, batch = with_adapters(load_pretrained(type(eager), tmp_path)), ragged([3], place)
    expected = loss_and_gradient(with_adapters(eager).to(place), batch)
    chosen = eager(**batch, output_router_logits=True).router_logits[0].argmax(1).tolist()

    reads, read = set(), File.read
    monkeypatch.setattr(File, "read", lambda *given: reads.add(given[:2]) or read(*given))
    found = loss_and_gradient(prepare(ours.to(place)), batch)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    pieces = ours.base_model.model.model.layers[0].mlp.experts.down_proj.place.parts[0].pieces
    assert {n for n, x in enumerate(pieces.pieces) if x[:2] in reads} == set(chosen)


def test_outside_a_step_a_weight_is_decoded_on_its_device(place, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", kind=KINDS.Q4_0)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name).to(place)
    ours, x = stored(path, torch.float32).to(place), torch.randn(2, 64, device=place)
    torch.testing.assert_close(ours.lm_head(x), theirs.lm_head(x))
    ids = torch.tensor([7, 200, 7], device=place)
    assert torch.equal(*[model.model.embed_tokens(ids) for model in (ours, theirs)])


class LazyStreams(TorchDispatchMode):
    """Streams of copies, each of which runs only when something waits for it. One stream may be
    `hasty` instead, and run as soon as its waits allow."""

    def __init__(self, hasty):
        super().__init__()
        self.own, self.ring = deque(), deque()
        self.current, self.hasty = self.own, hasty and getattr(self, hasty)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.copy_.default:
            return op(*args, **kwargs or {})
        target, source = args[0].numpy(), args[1].numpy()
        self.add(self.current, lambda: np.copyto(target, source))
        return args[0]

    def add(self, stream, work):
        stream.append(work)
        if stream is self.hasty:
            self.run_until(stream, work)

    def run_until(self, stream, work):
        while work in stream:
            stream.popleft()()

    def backend(self):
        @contextmanager
        def making_current(stream):
            self.current = stream
            yield
            self.current = self.own

        def event():
            def record(stream):
                made.synchronize = lambda: self.run_until(stream, mark)
                self.add(stream, mark := lambda: None)

            made = SimpleNamespace(record=record, synchronize=lambda: None)
            made.wait = lambda stream: self.add(stream, lambda wait=made.synchronize: wait())
            return made

        streams = {"Stream": lambda: self.ring, "current_stream": lambda _: self.own}
        return SimpleNamespace(Event=event, stream=making_current, **streams)


@pytest.mark.parametrize("hasty", [None, "own", "ring"])
def test_the_ring_is_right_whichever_stream_lags(hasty, monkeypatch):
    """Each weight takes the place of the last, which a kernel must have read by then."""
    streams, weights = LazyStreams(hasty), torch.randint(256, (30, 100), dtype=torch.uint8)
    monkeypatch.setattr(torch, "get_device_module", lambda _: streams.backend())
    ring, place = Ring(torch.device("cpu"), 8 * 32), torch.zeros_like(weights[0])
    seen = torch.zeros_like(weights)
    with streams:
        for weight, row in zip(weights, seen, strict=True):
            ring.page(PageIn(), [DeviceArray(weight)], DeviceArray(place))
            row.copy_(place)
    assert streams.own or hasty  # the host has not waited for the last kernels
    while streams.own:
        streams.own.popleft()()
    assert torch.equal(seen, weights)

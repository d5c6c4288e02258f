"""Runs a compiled step on PyTorch's tensors, as one node of autograd's graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from refold.compiler.function import Call
from refold.compiler.ledger import Claim
from refold.ir.step import Arguments, Results
from refold.ir.types import TensorType
from refold.runtime.device_array import upload
from refold.torch import internals, memories
from refold.torch.capture.calls import Captured
from refold.torch.memories import (
    arranged_like,
    empty,
    footprint_of,
    gradient_bytes,
    in_order,
    shared,
)


class BackwardPasses:
    """Remembers the gradients that a model's calls gave to the backward pass that is running.
    Autograd holds those until the last call has given its own."""

    def __init__(self) -> None:
        self._number, self._bytes = -1, 0

    def waiting_bytes(self) -> int:
        return self._bytes if self._number == internals.running_backward_pass() else 0

    def note(self, size: int) -> None:
        self._number, self._bytes = internals.running_backward_pass(), size


class Invocation:
    """One call, from its forward pass to its backward pass."""

    def __init__(
        self,
        captured: Captured,
        call: Call,
        tensors: Sequence[torch.Tensor],
        device: torch.device,
        passes: BackwardPasses,
    ) -> None:
        self._captured, self._call, self._device, self._passes = captured, call, device, passes
        self._tensors, self.varying = tensors, captured.varying
        self._learnt = [tensors[position] for position in captured.learnt]
        self._is_split = bool(captured.learnt) and not call.signature.joint
        self._reserved = call.reserved - gradient_bytes(self._learnt)  # for an optimizer
        self._outputs: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor] | None = None
        self._claim: Claim | None = None
        self.is_half_done = False  # as a frame is

    def run(self) -> list[torch.Tensor]:
        apply: Any = _Node.apply
        return list(apply(self, *self._learnt) if self._learnt else self.forward())

    @property
    def watched(self) -> list[torch.Tensor]:
        """What must not change before the backward pass."""
        states = self._captured.step.states
        lasting = [
            x for at, x in enumerate(self._tensors) if at not in states and not x.is_inference()
        ]
        return lasting if self._is_split else []

    def forward(
        self, states: Sequence[torch.Tensor] = (), numbers: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """An optimizer's `states` and `numbers` follow the arguments of the captured call."""
        captured, signature = self._captured, self._call.signature
        views = [in_order(x) for x in self._tensors]
        key = None
        if captured.step.has_key:
            (key,) = self._placed([torch.randint(2**32, (2,), device="cpu").to(torch.uint32)], -1)
        given = Arguments(views, key, optimizer=[*states, *self._placed(numbers)])
        self._arguments = given.map(lambda x: x.to(self._device).contiguous())
        slots = Results(signature.results.outputs) if self._is_split else signature.results
        results = slots.map(lambda slot: empty(slot.type, self._device))
        outputs, self._gradients = list(results.outputs), list(results.gradients.values())
        run = self._call.forward if self._is_split else self._call.run
        try:
            run(self._arguments.map(shared), results.map(shared))
        finally:
            self.is_half_done = self._call.is_half_done
        written = set(signature.writes)
        for home, (view, used) in enumerate(zip(given, self._arguments, strict=True)):
            if home in written:
                if used is not view:
                    view.copy_(used)
                torch.autograd.graph.increment_version(view)
        if self._is_split:
            self._outputs = [y.detach() for y in outputs]
            self._versions = list(map(internals.version_of, outputs))
        else:
            self._release()
            if self._call.ledger.has_size:
                self._claim = self._call.ledger.claim(footprint_of(self._gradients))
        if captured.faults and (number := int(outputs.pop())):
            fault = captured.faults[number - 1]
            raise fault.kind(fault.message)
        return outputs

    def _placed(self, numbers: Sequence[torch.Tensor], first: int = 0) -> list[torch.Tensor]:
        """On a GPU each goes where it went the last time, so that a recorded step still serves."""
        if not memories.is_gpu(self._device):
            return list(numbers)
        placed = {}
        for place, x in enumerate({id(x): x for x in numbers}.values(), first):
            type = TensorType(tuple(x.shape), memories.dtype_from(x.dtype))
            standing: Any = self._call.arena.standing(place, type)
            placed[id(x)] = standing.tensor
            upload(x, placed[id(x)])
        return [placed[id(x)] for x in numbers]

    def _release(self) -> None:
        self._arguments, self._outputs, self._tensors, self._claim = Arguments([]), [], [], None
        self._call.close()

    def backward(self, arriving: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        seeds, again = [arriving[at] for at in self._captured.varying], internals.retains_graph()
        if self._gradients is None:
            raise RuntimeError("this call's backward pass has run; to repeat it, retain_graph=True")
        gradients = self._computed(seeds) if self._is_split else self._scaled(seeds[0], again)
        tensors = self._learnt
        if not again:
            self._gradients = None  # so that autograd may keep them as they are
            self._learnt = []
            self._release()
        return [arranged_like(dx, x).to(x.device) for dx, x in zip(gradients, tensors, strict=True)]

    def _scaled(self, seed: torch.Tensor | None, again: bool) -> list[torch.Tensor]:
        """A joint step has the gradients of its loss already."""
        assert self._gradients is not None
        factor = 0 if seed is None else seed.item()
        if again:
            return [dx * factor for dx in self._gradients]
        return self._gradients if factor == 1 else [dx.mul_(factor) for dx in self._gradients]

    def _computed(self, seeds: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        call, outputs = self._call, self._outputs
        if self._versions != list(map(internals.version_of, outputs)):
            call.forget_forward()
            outputs = list(map(torch.empty_like, outputs))  # the caller has changed the first ones
        pairs = zip(seeds, self._captured.varying, strict=True)
        given = {
            at: torch.zeros_like(outputs[at]) if dy is None else dy.contiguous() for dy, at in pairs
        }
        slots = call.signature.results.gradients
        gradients = {at: empty(slot.type, self._device) for at, slot in slots.items()}
        earlier = gradient_bytes(self._learnt) + self._passes.waiting_bytes()
        call.reserved = self._reserved + earlier
        arguments, results = (
            replace(self._arguments, seeds=given),
            Results(outputs, gradients=gradients),
        )
        call.backward(arguments.map(shared), results.map(shared))
        self._passes.note(sum(dx.nbytes for dx in gradients.values()))
        return list(gradients.values())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, ctx.invocation = invocation.forward(), invocation
        ctx.save_for_backward(*invocation.watched)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[y for at, y in enumerate(outputs) if at not in invocation.varying]
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *arriving: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (raises if one of them has changed)
        return None, *ctx.invocation.backward(arriving)

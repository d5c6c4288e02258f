"""Runs a compiled step on PyTorch's tensors, as one node of autograd's graph."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from refold.ir.step import Arguments
from refold.ir.types import TensorType
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.device_array import upload
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.torch import internals, memories
from refold.torch.capture.calls import Captured
from refold.torch.memories import arranged_like, empty, in_order, shared


class Arenas:
    """A model's steps share one arena. A call takes another only while that one still holds a
    forward pass that awaits its backward pass."""

    def __init__(self) -> None:
        self._idle: dict[Device, Arena] = {}

    def take(self, device: Device, most_bytes: float) -> Arena:
        arena = self._idle.pop(device, None)
        return arena if arena and arena.block.size <= most_bytes else Arena(device)

    def give_back(self, arena: Arena) -> None:
        self._idle[arena.device] = arena


class Invocation:
    """One call, from its forward pass to its backward pass."""

    def __init__(
        self,
        captured: Captured,
        executable: Executable,
        tensors: Sequence[torch.Tensor],
        device: torch.device,
        arenas: Arenas,
        most_arena_bytes: float,
    ) -> None:
        self._captured, self._executable, self._device = captured, executable, device
        self._tensors, self.varying = tensors, captured.varying
        self._learnt = [tensors[position] for position in captured.learnt]
        self._arena: Any = arenas.take(executable.device, most_arena_bytes)
        self._give_back = weakref.finalize(self, arenas.give_back, self._arena)
        self._outputs: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor] | None = None
        self._frame: Frame | None = None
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
        return lasting if self._frame else []

    def forward(
        self, states: Sequence[torch.Tensor] = (), numbers: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """An optimizer's `states` and `numbers` follow the arguments of the captured call."""
        captured, signature = self._captured, self._executable.signature
        views = [in_order(x) for x in self._tensors]
        key = None
        if captured.step.has_key:
            (key,) = self._placed([torch.randint(2**32, (2,), device="cpu").to(torch.uint32)], -1)
        given = Arguments(views, key, optimizer=[*states, *self._placed(numbers)])
        self._arguments = given.map(lambda x: x.to(self._device).contiguous())
        frame, outputs = self._new_frame()
        is_split = bool(captured.learnt) and not signature.joint
        try:
            frame.forward() if is_split else frame.run()
        finally:
            self.is_half_done = frame.is_half_done
        written = set(signature.writes)
        for home, (view, used) in enumerate(zip(given, self._arguments, strict=True)):
            if home in written:
                if used is not view:
                    view.copy_(used)
                torch.autograd.graph.increment_version(view)
        if is_split:
            self._frame, self._outputs = frame, [y.detach() for y in outputs]
            self._versions = list(map(internals.version_of, outputs))
        else:
            self._release()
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
            placed[id(x)] = self._arena.standing(place, type).tensor
            upload(x, placed[id(x)])
        return [placed[id(x)] for x in numbers]

    def _new_frame(self) -> tuple[Frame, list[torch.Tensor]]:
        """Memory that is never touched, such as that of the seeds here, costs nothing."""
        signature = self._executable.signature
        seeds = {at: empty(x.type, self._device) for at, x in signature.arguments.seeds.items()}
        results = signature.results.map(lambda slot: empty(slot.type, self._device))
        self._gradients = list(results.gradients.values())
        arguments = replace(self._arguments, seeds=seeds).map(shared)
        frame = Frame(self._executable, arguments, results.map(shared), self._arena)
        return frame, list(results.outputs)

    def _release(self) -> None:
        self._frame, self._arena, self._arguments, self._outputs = None, None, Arguments([]), []
        self._tensors = []
        self._give_back()

    def backward(self, arriving: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        seeds, again = [arriving[at] for at in self._captured.varying], internals.retains_graph()
        if self._gradients is None:
            raise RuntimeError("this call's backward pass has run; to repeat it, retain_graph=True")
        gradients = self._computed(seeds, again) if self._frame else self._scaled(seeds[0], again)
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

    def _computed(self, seeds: Sequence[torch.Tensor | None], again: bool) -> list[torch.Tensor]:
        frame, outputs = self._frame, self._outputs
        assert frame is not None
        if not frame.holds_forward or self._versions != list(map(internals.version_of, outputs)):
            frame, _ = self._new_frame()  # the caller has the first outputs and gradients
            frame.forward(update_states=False)
        pairs = zip(seeds, self._captured.varying, strict=True)
        given = {
            at: torch.zeros_like(outputs[at]) if dy is None else dy.contiguous() for dy, at in pairs
        }
        frame.bind(replace(self._arguments, seeds=given).map(lambda x: shared(x.detach())))
        frame.backward()
        assert self._gradients is not None
        return self._gradients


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

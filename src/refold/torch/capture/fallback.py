"""Operators that Refold has no kernel for. They run in PyTorch, between its own kernels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any

import numpy as np
import torch

from refold.extents.axes import equate
from refold.extents.rules.table import Padder, Rule, rule_for
from refold.extents.sites import Notes, Site
from refold.extents.values import Padded
from refold.ir.dtypes import Array
from refold.ir.graph import Gradients, Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.torch import internals
from refold.torch.capture.trees import Tree
from refold.torch.memories import array_from, tensor_from


@dataclass(frozen=True)
class InPyTorch(HostPrimitive):
    """A complex tensor is a value with a last axis of 2. If it has a `stream`, its last input is
    the random key, from which it seeds PyTorch so that a second run draws the same."""

    takes_tensors = True
    op: Any
    arguments: Tree
    device: torch.device
    complexes: tuple[bool, ...]  # for each tensor among the arguments
    learning: tuple[bool, ...]  # likewise: whether it needs a gradient
    results: tuple[TensorType, ...]
    stream: int | None = None
    # If any results are named here, it also takes their gradients, and gives those of the inputs.
    seeded: tuple[int, ...] = ()
    # The padded axes, each as (tensor, axis). Their extents follow the tensors and the key.
    padded: tuple[tuple[int, int], ...] = ()

    @property
    def pulls_back(self) -> bool:
        return bool(self.seeded)

    @property
    def fallback(self) -> str:
        return str(self.op)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(compress(types, self.learning)) if self.pulls_back else self.results

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        return tuple(map(array_from, self._results(list(map(_as_tensor, arrays)))))

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for output, result in zip(
            outputs, self._results(list(map(_as_tensor, inputs))), strict=True
        ):
            _as_tensor(output).copy_(result)

    def _results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = [x.to(self.device) for x in tensors[: len(self.complexes)]]
        rest = list(tensors[len(self.complexes) :])
        key = None if self.stream is None else rest.pop(0)
        shapes = [x.shape for x in compress(given, self.learning)]
        for position, axis in self.padded:
            given[position] = given[position].narrow(axis, 0, int(rest.pop(0))).contiguous()
        learnt = [x.requires_grad_(self.pulls_back) for x in compress(given, self.learning)]
        with (
            torch.set_grad_enabled(self.pulls_back),
            torch.autocast(self.device.type, enabled=False),
            nullcontext() if key is None else self._seeded(key),
        ):
            results = self._call(given)
            if self.pulls_back:
                seeded = [results[at] for at in self.seeded]
                seeds = [
                    _resized(dy, y.shape).to(y.device) for dy, y in zip(rest, seeded, strict=True)
                ]
                results = _pulled_back(seeded, seeds, learnt)
        wanted = shapes if self.pulls_back else [type.shape for type in self.results]
        pairs = zip(results, wanted, strict=True)
        return [_resized(y.detach().resolve_neg(), shape) for y, shape in pairs]

    @contextmanager
    def _seeded(self, key: torch.Tensor) -> Iterator[None]:
        """A block in which the device's generator follows the key. It is put back afterwards."""
        low, high = key.tolist()
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        before = generator.get_state()
        generator.manual_seed((high << 32 | low) ^ self.stream)
        try:
            yield
        finally:
            generator.set_state(before)

    def _call(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(given, self.complexes, strict=True)
        args, kwargs = self.arguments.fill([torch.view_as_complex(x) if c else x for x, c in pairs])
        results = [y for y in internals.tree_leaves(self.op(*args, **kwargs)) if y is not None]
        reals = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
        return [
            y.to(getattr(torch, t.dtype.name)) for y, t in zip(reals, self.results, strict=True)
        ]

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        """An unused result gets no gradient, not zeros, which PyTorch might divide by zero."""
        pairs = enumerate(zip(arriving, node.outputs, strict=True))
        seeds = {at: dy for at, (dy, y) in pairs if dy is not None and y.dtype.kind == "f"}
        if not seeds or not any(self.learning):
            return [None] * len(node.inputs)
        gradients = iter(replace(self, seeded=tuple(seeds)).apply(*node.inputs, *seeds.values()))
        found = [next(gradients) if learns else None for learns in self.learning]
        return found + [None] * (len(node.inputs) - len(found))

    def operations(self, node: Node) -> float:
        return 100 * sum(x.size for x in (*node.inputs, *node.outputs))

    def working_bytes(self, node: Node) -> int:
        # Another library's kernel may trust its inputs, and crash on made-up ones. So may a GPU's.
        can_measure = self.op.namespace == "aten" and self.device.type == "cpu"
        types, first = (
            [x.type for x in node.inputs],
            len(self.complexes) + (self.stream is not None),
        )
        del types[first : first + len(self.padded)]
        measured = can_measure and _most_allocated(replace(self, padded=()), tuple(types))
        copies = sum(x.type.nbytes for x in (*node.inputs, *node.outputs))
        return (measured or 4 * copies) + (copies if self.padded else 0)


@rule_for(InPyTorch)
class _Cropping(Rule):
    """PyTorch is given the true tensors, so it can run at any size."""

    def form(self, op: InPyTorch) -> object:
        return replace(op, results=())

    def relate(self, op: InPyTorch, site: Site, notes: Notes) -> None:
        """A result's axis is taken to be the first input's of that size, as later calls must bear
        out. Those need not: a failure only costs another plan."""
        given = {axis.size: axis for axes in reversed(site.inputs) for axis in reversed(axes)}
        made = [axis for axes in site.outputs for axis in axes if axis.size in given]
        equate(made, [given[axis.size] for axis in made])

    def pad(self, op: InPyTorch, site: Site, padder: Padder, *inputs: Padded) -> list[Value]:
        values, padded, extents = [x.value for x in inputs], [], []
        for position, x in enumerate(inputs):
            for at, axis in enumerate(x.axes):
                if padder.bounds.vary(axis):
                    values[position] = padder.compacted(values[position], at, axis)
                    padded.append((position, at))
                    extents.append(padder.extent(axis))
        pairs = zip(site.outputs, op.results, strict=True)
        types = tuple(TensorType(padder.bounds.shape(axes), y.dtype) for axes, y in pairs)
        made = list(replace(op, results=types, padded=tuple(padded)).apply(*values, *extents))
        for number, axes in enumerate(site.outputs):
            for at in range(len(axes)):
                made[number] = padder.spread(made[number], at, axes)
        return made


def _as_tensor(x: Any) -> torch.Tensor:
    """A GPU's runtime gives tensors already."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    return tensor_from(np.require(x, requirements="W"))


def _resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Crops a tensor to a shape, or pads it with zeros."""
    if x.shape == tuple(shape) or x.ndim != len(shape):
        return x
    margins = [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]
    return torch.nn.functional.pad(x, [n for margin in reversed(margins) for n in margin])


def _pulled_back(results: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, inputs))
    outputs, given = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, given, materialize_grads=True))


@lru_cache(maxsize=256)
def _most_allocated(op: InPyTorch, types: tuple[TensorType, ...]) -> int | None:
    """By a run on made-up inputs, on a thread of its own so that no profiler is disturbed."""

    def measure() -> int:
        arrays = [np.full(x.shape, x.dtype.kind == "f", x.dtype) for x in types]
        with internals.allocations(on_gpu=False) as changes:
            op.reference(*arrays)
        return max(accumulate(changes, initial=0))

    with ThreadPoolExecutor(1, "refold-footprints") as thread:
        return None if (job := thread.submit(measure)).exception() else job.result()

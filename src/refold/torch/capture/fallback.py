"""Operators that Refold has no kernel for. They run in PyTorch, between its own kernels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any

import numpy as np
import torch

from refold.ir.dtypes import Array
from refold.ir.graph import Gradients, Node
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.torch import internals
from refold.torch.capture.trees import Tree


@dataclass(frozen=True)
class InPyTorch(HostPrimitive):
    """A complex tensor is a value with a last axis of 2. If it has a `stream`, its last input is
    the random key, from which it seeds PyTorch so that a second run draws the same."""

    op: Any
    arguments: Tree
    complexes: tuple[bool, ...]  # for each tensor among the arguments
    learning: tuple[bool, ...]  # likewise: whether it needs a gradient
    results: tuple[TensorType, ...]
    stream: int | None = None
    # If any results are named here, it also takes their gradients, and gives those of the inputs.
    seeded: tuple[int, ...] = ()

    @property
    def pulls_back(self) -> bool:
        return bool(self.seeded)

    @property
    def fallback(self) -> str:
        return str(self.op)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(compress(types, self.learning)) if self.pulls_back else self.results

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        tensors = [torch.from_numpy(np.require(x, requirements="W")) for x in arrays]
        given, rest = tensors[: len(self.complexes)], tensors[len(self.complexes) :]
        learnt = [x.requires_grad_(self.pulls_back) for x in compress(given, self.learning)]
        with (
            torch.set_grad_enabled(self.pulls_back),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([], enabled=self.stream is not None),
        ):
            if self.stream is not None:
                low, high = rest.pop(0).tolist()
                torch.default_generator.manual_seed((high << 32 | low) ^ self.stream)
            results = self._call(given)
            if self.pulls_back:
                results = _pulled_back([results[at] for at in self.seeded], rest, learnt)
        return tuple(y.detach().resolve_neg().numpy() for y in results)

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
        return found + [None] * (self.stream is not None)

    def operations(self, node: Node) -> float:
        return 100 * sum(x.size for x in (*node.inputs, *node.outputs))

    def working_bytes(self, node: Node) -> int:
        # Another library's kernel may trust its inputs, and crash on made-up ones.
        can_measure = self.op.namespace == "aten"
        measured = can_measure and _most_allocated(self, tuple(x.type for x in node.inputs))
        return measured or 4 * sum(x.type.nbytes for x in (*node.inputs, *node.outputs))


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

"""Recurrences along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.ir.dtypes import FLOAT64, Array
from refold.ir.graph import AxisMap, Gradients, Node, Value, alike
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require
from refold.ir.views import reshape, reverse


@dataclass(frozen=True)
class RunningSum(HostPrimitive):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        return x

    def reference(self, x: Array) -> Array:
        return np.cumsum(x, self.axis, x.dtype)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        np.cumsum(inputs[0], self.axis, inputs[0].dtype, out=outputs[0])

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [reverse(self(reverse(dy, self.axis)), self.axis)]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, set(range(node.outputs[0].rank)) - {self.axis})

    def operations(self, node: Node) -> float:
        return 30 * node.outputs[0].size

    def working_bytes(self, node: Node) -> int:
        return 0


@dataclass(frozen=True)
class CTC(HostPrimitive):
    """The CTC loss of each sequence, and its gradient. If the frames are too few to spell the
    labels, both are 0. If they are enough but no path has a chance, the loss is infinite.

    The inputs are log probabilities [time, batch, classes], labels [batch, longest], and how many
    frames and how many labels each sequence has.
    """

    blank: int

    def infer(
        self, scores: TensorType, labels: TensorType, frames: TensorType, lengths: TensorType
    ) -> tuple[TensorType, ...]:
        require(scores.rank == 3 and labels.rank == 2, "needs 3 axes of scores and 2 of labels")
        batch = scores.shape[1:2]
        fits = labels.shape[:1] == frames.shape == lengths.shape == batch
        require(fits, "needs labels and lengths for each sequence")
        require(0 <= self.blank < scores.shape[2], f"has no class {self.blank}")
        return TensorType(batch, scores.dtype), scores

    def reference(
        self, scores: Array, labels: Array, frames: Array, lengths: Array
    ) -> tuple[Array, Array]:
        losses, slopes = np.zeros(len(labels), scores.dtype), np.zeros_like(scores)
        for number, spelling in enumerate(labels):
            spelling = spelling[: max(lengths[number], 0)].clip(0, scores.shape[2] - 1)
            states = np.full(2 * len(spelling) + 1, self.blank)
            states[1::2] = spelling
            emitted = scores[: max(frames[number], 0), number, states].astype(FLOAT64)
            before = _arrivals(emitted, states)
            after = _arrivals(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
            through = before + emitted + after
            total = np.logaddexp.reduce(through[:1], None, initial=-np.inf)
            if total != -np.inf:
                losses[number] = -total
                where: Any = np.arange(len(emitted))[:, None], number, states
                np.subtract.at(slopes, where, np.exp(through - total).astype(scores.dtype))
            elif len(emitted) >= max(_frames_needed(spelling), 1):
                losses[number] = np.inf
        return losses, slopes

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        dy = arriving[0]
        dx = None if dy is None else node.outputs[1] * reshape(dy, (dy.size, 1))
        return [dx, None, None, None]

    def operations(self, node: Node) -> float:
        time, batch, _ = node.inputs[0].shape
        return time * batch * (200_000 + 2000 * node.inputs[1].shape[1])

    def working_bytes(self, node: Node) -> int:
        table = node.inputs[0].shape[0] * (2 * node.inputs[1].shape[1] + 1) * FLOAT64.itemsize
        return 10 * table + sum(y.type.nbytes for y in node.outputs)


def _frames_needed(spelling: Array) -> int:
    """The fewest frames that spell the labels: one each, and a blank between two equal ones."""
    return len(spelling) + int(np.count_nonzero(spelling[1:] == spelling[:-1]))


def _arrivals(emitted: Array, states: Array) -> Array:
    """The log probability of reaching each state at each time, before it emits."""
    table = np.full(emitted.shape, -np.inf)
    table[:1, :2] = 0
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)  # over a blank, between unequal labels
    for time in range(1, len(emitted)):
        left = table[time - 1] + emitted[time - 1]
        table[time] = left
        table[time, 1:] = np.logaddexp(table[time, 1:], left[:-1])
        table[time, 2:] = np.logaddexp(table[time, 2:], left[:-2] + skips)
    return table

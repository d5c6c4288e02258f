"""The steps of object detection in which each choice depends on those before it."""

from dataclasses import dataclass

import numpy as np

from refold.ir.dtypes import BOOL, INT32, INT64, Array
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require


@dataclass(frozen=True)
class NonMaxSuppression(HostPrimitive):
    """Which boxes survive non-maximum suppression.

    `boxes` is [batch, count, 4], best first, each as left, top, right and bottom. A box that is
    still `alive` removes the later ones of its class whose overlap with it exceeds `threshold`.
    """

    threshold: float

    def infer(self, boxes: TensorType, classes: TensorType, alive: TensorType) -> TensorType:
        fits = alive.rank == 2 and boxes.shape == (*alive.shape, 4) and classes.shape == alive.shape
        require(fits and alive.dtype == BOOL, "needs four corners, a class and a flag for each box")
        return alive

    def reference(self, boxes: Array, classes: Array, alive: Array) -> Array:
        kept = np.zeros(alive.shape, BOOL)
        for image, corners in enumerate(boxes):
            low, high = corners[:, :2], corners[:, 2:]
            areas = (high - low).clip(0).prod(1)
            waiting = np.flatnonzero(alive[image])
            while waiting.size:
                best, rest = waiting[0], waiting[1:]
                kept[image, best] = True
                sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
                shared = sides.clip(0).prod(1)
                close = shared / (areas[best] + areas[rest] - shared) > self.threshold
                waiting = rest[~(close & (classes[image, rest] == classes[image, best]))]
        return kept

    def operations(self, node: Node) -> float:
        batch, count = node.outputs[0].shape
        return batch * count * (20_000 + 30 * count)

    def working_bytes(self, node: Node) -> int:
        return node.outputs[0].size + 24 * INT64.itemsize * node.outputs[0].shape[1]


@dataclass(frozen=True)
class Match(HostPrimitive):
    """Pairs the rows and columns of [batch, rows, columns], highest score first, while the score
    exceeds `threshold`. Gives each row's column and each column's row, or -1."""

    threshold: float
    most: int  # pairs in one matrix

    def infer(self, scores: TensorType) -> tuple[TensorType, ...]:
        require(scores.rank == 3 and scores.dtype.kind == "f", "needs matrices of floats")
        return tuple(TensorType((scores.shape[0], size), INT32) for size in scores.shape[1:])

    def reference(self, scores: Array) -> tuple[Array, Array]:
        columns, rows = (np.full((len(scores), size), -1, INT32) for size in scores.shape[1:])
        for number, matrix in enumerate(scores):
            free = np.where(matrix > self.threshold, matrix, -np.inf)
            for _ in range(min(self.most, *matrix.shape)):
                row, column = np.unravel_index(free.argmax(), free.shape)
                if free[row, column] == -np.inf:
                    break
                columns[number, row], rows[number, column] = column, row
                free[row] = free[:, column] = -np.inf
        return columns, rows

    def operations(self, node: Node) -> float:
        return node.inputs[0].size * min(self.most, *node.inputs[0].shape[1:])

    def working_bytes(self, node: Node) -> int:
        scores = node.inputs[0].type
        matrix = scores.nbytes // max(scores.shape[0], 1)
        return 3 * matrix + sum(y.type.nbytes for y in node.outputs)

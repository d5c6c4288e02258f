"""Gradients that MXNet stores as `row_sparse`.

Here they are dense arrays that also know which rows MXNet would have stored, since its optimizers
leave the other rows alone. Those are the rows that a sparse embedding looked up, even if their
gradient is 0, and any row that is not all zeros.
"""

from collections.abc import Sequence

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.runtime.tensors import Memory, Storage

NO_ROWS: Array = np.zeros(0, INT64)


class RowSparse(Storage):
    """The storage of such a gradient. A write makes it forget which rows were looked up."""

    __slots__ = ("_noted_at", "_rows", "row_count")

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self.row_count, self.looked_up = row_count, NO_ROWS

    @property
    def looked_up(self) -> Array:
        return self._rows if self._noted_at == self.version else NO_ROWS

    @looked_up.setter
    def looked_up(self, rows: Array) -> None:
        self._rows, self._noted_at = rows, self.version


def looked_up(storage: Storage) -> Array:
    return storage.looked_up if isinstance(storage, RowSparse) else NO_ROWS


def note_lookups(storage: Storage, *rows: Array | Sequence[int]) -> None:
    """Tells a row-sparse gradient that has just been written all the rows that were looked up."""
    if isinstance(storage, RowSparse):
        storage.looked_up = np.unique(np.concatenate([NO_ROWS, *rows]).astype(INT64))


def rows_at(indices: Memory, row_count: int) -> Array:
    """Returns the rows that a sparse embedding reads for these indices."""
    rows: Array = np.trunc(np.unique(np.asarray(indices)).astype("float64"))
    if (outside := rows[~((rows >= 0) & (rows < row_count))]).size:
        raise FailedCheck(
            f"an Embedding with sparse_grad=True has {row_count} rows, but got index {outside[0]:g}"
        )
    return rows.astype(INT64)


def is_sparse_lookup(node: SymbolNode) -> bool:
    return node.op is not None and node.op.name == "Embedding" and node.settings.sparse_grad


def sparse_lookups(net: Net) -> dict[SymbolNode, list[Output]]:
    """Returns the variables that only sparse embeddings read, each with their indices."""
    lookups: dict[SymbolNode, list[Output]] = {}
    read_densely = {head.node for head in net.heads}
    for node in net.nodes:
        if is_sparse_lookup(node):
            indices, table = node.inputs
            lookups.setdefault(table.node, []).append(indices)
            read_densely.add(indices.node)
        else:
            read_densely.update(source.node for source in node.inputs)
    return {x: lookups[x] for x in net.arguments if x in lookups and x not in read_densely}

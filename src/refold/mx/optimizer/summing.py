"""Sums gradients over the workers."""

from collections.abc import Sequence

from refold.mx.imperative.sparse_rows import looked_up, note_lookups
from refold.mx.ndarray.ndarray import NDArray
from refold.runtime.collectives import Workers


def sum_over_workers(workers: Workers, gradients: Sequence[NDArray]) -> None:
    """Replaces each gradient with its sum over the workers. A row-sparse one gets the rows that any
    worker looked up."""
    own = [looked_up(x._storage).tolist() for x in gradients if x._is_row_sparse]
    rows = workers.meet(f"summing {len(own)} sparse gradients", own) if own else []
    workers.sum_in_place([x._tensor for x in gradients])
    for number, gradient in enumerate(x for x in gradients if x._is_row_sparse):
        note_lookups(gradient._storage, *[each[number] for each in rows])

"""A sequence is a list of steps, or one array or symbol with a time axis."""

from collections.abc import Sequence
from typing import Any

from refold.mx import ndarray, symbol
from refold.mx.calls.operands import Operand
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.symbol.symbol import Symbol


def is_merged(sequence: Any) -> bool:
    return isinstance(sequence, Operand)


def namespace_of(sequence: Any) -> Any:
    """Returns `mx.sym` for a sequence of symbols, and `mx.nd` for one of arrays."""
    first = sequence if is_merged(sequence) else sequence[0]
    return symbol if isinstance(first, Symbol) else ndarray


def as_steps(sequence: Any, length: int, layout: str) -> list[Any]:
    if not is_merged(sequence):
        if not isinstance(sequence, Sequence):
            raise FailedCheck(f"unroll takes an array, a symbol or a list, not {sequence!r}")
        _require_length(len(sequence), length)
        return list(sequence)
    axis, is_symbol = layout.index("T"), isinstance(sequence, Symbol)
    if not is_symbol:
        _require_length(sequence.shape[axis], length)
    steps = sequence.split(axis=axis, num_outputs=length, squeeze_axis=True)
    return list(steps) if is_symbol or length > 1 else [steps]


def _require_length(found: int, length: int) -> None:
    if found != length:
        raise FailedCheck(f"unroll got {found} inputs for {length} steps")


def arranged(sequence: Any, length: int, layout: str, merge: bool | None) -> Any:
    """Returns the sequence merged along its time axis if `merge` is True, as a list of steps if it
    is False, and unchanged if it is None."""
    if merge is None or (merge and is_merged(sequence)):
        return sequence
    steps = as_steps(sequence, length, layout)
    return namespace_of(steps).stack(*steps, axis=layout.index("T")) if merge else steps


def masked(sequence: Any, length: int, layout: str, valid_length: Any) -> Any:
    """Returns the sequence in the same form, with zeros past the end of each sample."""
    if valid_length is None:
        return sequence
    merged = arranged(sequence, length, layout, merge=True)
    cut = namespace_of(merged).SequenceMask(
        merged, valid_length, use_sequence_length=True, axis=layout.index("T")
    )
    return arranged(cut, length, layout, is_merged(sequence))


def turned(merged: Any, valid_length: Any) -> Any:
    """Reverses a merged sequence along its first axis. What lies past the end of a sample stays
    where it is."""
    has_lengths = valid_length is not None
    return namespace_of(merged).SequenceReverse(
        merged, valid_length, use_sequence_length=has_lengths
    )


def backwards(steps: Sequence[Any], valid_length: Any) -> list[Any]:
    """Reverses a list of steps, as `turned` does a merged sequence."""
    if valid_length is None:
        return list(steps[::-1])
    return as_steps(turned(arranged(steps, len(steps), "TN", True), valid_length), len(steps), "TN")


def at_the_end(steps: Sequence[Any], valid_length: Any) -> Any:
    """Returns the last valid step of each sample."""
    merged = arranged(steps, len(steps), "TN", merge=True)
    return namespace_of(merged).SequenceLast(merged, valid_length, use_sequence_length=True)

"""Clipping gradients by their norm, taken over all of them."""

from collections.abc import Sequence

from refold.ir.composites import widen
from refold.ir.dtypes import FLOAT32
from refold.ir.elementwise import cast, minimum, sqrt
from refold.ir.graph import Value
from refold.ir.reductions import sum_products
from refold.ir.views import reshape


def clipping_factor(gradients: Sequence[Value], most_norm: float) -> Value:
    """Returns the factor that brings the gradients' norm down to `most_norm`, or 1.

    It takes the last gradient first, as a backward pass makes them, so none waits for its turn.
    """
    squares = [sum_products(widen(dx), widen(dx), range(dx.rank)) for dx in reversed(gradients)]
    first, *rest = (cast(reshape(square, ()), FLOAT32) for square in squares)
    return minimum(most_norm / (sqrt(sum(rest, first)) + 1e-6), 1)


def scaled(gradients: Sequence[Value], factor: Value) -> list[Value]:
    return [cast(widen(dx) * cast(factor, widen(dx).dtype), dx.dtype) for dx in gradients]

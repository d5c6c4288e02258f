"""Complex numbers, as a last axis that holds the real and the imaginary part."""

from refold.ir.composites import Split
from refold.ir.elementwise import cos, sin
from refold.ir.graph import Value
from refold.ir.views import concat


def multiply(x: Value, y: Value) -> Value:
    (a, b), (c, d) = (Split(z.rank - 1, (1, 1)).apply(z) for z in (x, y))
    return concat([a * c - b * d, a * d + b * c], -1)


def from_polar(length: Value, angle: Value) -> Value:
    """Makes complex numbers from lengths and angles, each with a last axis of size 1."""
    return concat([length * cos(angle), length * sin(angle)], -1)

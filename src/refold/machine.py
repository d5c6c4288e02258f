"""What passes and kernels need to know of a processor."""

from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.types import DType

# The cost model's constants. They are fixed, not measured, so that a plan is reproducible.
CYCLES_PER_SECOND = 3.0e9
BYTES_PER_SECOND_AND_THREAD = 11e9
MOST_BYTES_PER_SECOND = 90e9
CACHED_BYTES, CACHED_COST = 4 * 2**20, 0.5  # moving a value this small costs this share
SECONDS_PER_KERNEL = 1e-6
SECONDS_PER_TURN, SECONDS_PER_OPERAND = 100e-6, 3e-6  # what Python adds to each turn of a loop


class Needs(NamedTuple):
    """What only a runtime knows of a kernel."""

    scratch_bytes: int = 0
    multiply_adds: int = 0


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    threads: int = 1

    def lanes(self, dtype: DType) -> int:
        """Elements to a vector. Narrow types keep step with float32, with which they mix."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def panel(self, dtype: DType) -> int:
        """The columns of a matrix product that are summed in registers at once."""
        return self.lanes(dtype) * (4 if self.registers > 16 and self.vector_bytes == 16 else 2)

    def seconds(self, multiply_adds: float, operations: float, moved_bytes: float) -> float:
        """The predicted time of a kernel. Arithmetic and memory traffic hardly overlap in
        products, and only partly elsewhere."""
        per_second = self.threads * CYCLES_PER_SECOND * 2 * (self.vector_bytes // 4)
        bandwidth = min(self.threads * BYTES_PER_SECOND_AND_THREAD, MOST_BYTES_PER_SECOND)
        arithmetic = (multiply_adds / 0.92 + operations * 0.7) / per_second
        return SECONDS_PER_KERNEL + arithmetic + moved_bytes / bandwidth

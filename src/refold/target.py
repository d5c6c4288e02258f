"""What passes and kernels need to know of a device.

The cost model's constants are fixed, not measured, so that a plan is reproducible.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from refold.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT16, INT32, DType

CACHED_COST = 0.5  # the share that moving a value costs while it is in the cache

CYCLES_PER_SECOND = 3.0e9
BYTES_PER_SECOND_AND_THREAD = 11e9
MOST_BYTES_PER_SECOND = 90e9
SECONDS_PER_KERNEL = 1e-6
SECONDS_PER_ITERATION = 100e-6  # what Python adds to each iteration of a loop
SECONDS_PER_OPERAND = 3e-6  # and to that, for each operand

# The rates of a data-centre GPU, at about two thirds of what its maker states.
GPU_OPERATIONS_PER_SECOND = 22e12
GPU_BYTES_PER_SECOND = 2.2e12
TENSOR_CORE_GAIN = {FLOAT32: 6, FLOAT16: 12, BFLOAT16: 12}
SECONDS_PER_LAUNCH = 4e-6  # inside a CUDA graph
PAGED_BYTES_PER_SECOND = 12e9  # from the host's memory, through pinned buffers


class Resources(NamedTuple):
    """The needs of a kernel that only its code generator knows."""

    scratch_bytes: int = 0
    multiply_adds: float = 0
    working_bytes: int = 0  # what a library allocates for it, outside the arena
    extra_seconds: float = 0  # beyond one pass over its inputs and outputs


class HalfTile(NamedTuple):
    """A processor's fastest way to multiply factors that are at least as accurate as bfloat16.

    Its instruction takes two neighbouring factors from each 32 bits of two vectors, and gives the
    sum of their two products in those 32 bits.
    """

    factor: DType
    sum: DType
    intrinsic: str
    accumulates: bool  # it also takes a vector to add to, first
    gain: float  # in speed, over float32


class Target(ABC):
    """A device as the passes and the planner see it: its sizes, and a model of its speed."""

    cached_bytes: ClassVar[int]  # a value this small is still in the cache for the next kernel
    alignment: ClassVar[int]  # of the offsets in the arena, if the planner's own is too little
    library_products: ClassVar[bool]  # another library runs contractions, so nothing fuses there

    is_half = False  # every product may round its factors
    threads = 1  # of the host
    paging_bytes = 0  # that the device keeps for paged weights to pass through

    @property
    def half_tile(self) -> HalfTile | None:
        """What products that round their factors run on, if Refold's own kernels have a way."""
        return None

    @property
    def library_bytes(self) -> int:
        """The bytes that the library of contractions keeps once it has run one."""
        return 0

    @abstractmethod
    def channels_last(self, dtype: DType) -> bool:
        """Whether convolutions of this type are faster with the channel axis last."""

    @abstractmethod
    def seconds(self, multiply_adds: float, operations: float, moved_bytes: float) -> float:
        """The predicted time of a kernel."""

    @abstractmethod
    def slicing_seconds(
        self, operands: int, iterations: int, moved_bytes: int, in_python: bool
    ) -> float:
        """The time that a loop adds to that of its bodies. With `in_python`, each iteration is
        started from there."""


@dataclass(frozen=True)
class CpuTarget(Target):
    cached_bytes = 4 * 2**20
    alignment = 1
    library_products = False

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    threads: int = 1
    is_half: bool = False

    @property
    def half_tile(self) -> HalfTile | None:
        features, bits = self.features.split(","), 8 * self.vector_bytes
        if "+avx2" not in features or bits < 256:
            return None
        # Every processor with `vdpbf16ps` has VNNI, which is as fast and rounds far less.
        if ("+avx512vnni" if bits == 512 else "+avxvnni") in features:
            return HalfTile(INT16, INT32, f"llvm.x86.avx512.vpdpwssd.{bits}", True, 1.8)
        intrinsic = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
        return HalfTile(INT16, INT32, intrinsic, False, 1.4)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one factor from a lane of a register, as NEON's can."""
        return self.is_arm

    @property
    def converts_halves(self) -> bool:
        """Whether the processor has instructions that convert between float16 and float32."""
        return self.is_arm or self.vector_bytes == 64 or "+f16c" in self.features

    @property
    def panels_bytes(self) -> int:
        """The size of a packed block that stays in the second-level cache, which is 1 MiB or more
        with AVX-512."""
        return (600 if self.vector_bytes == 64 else 256) * 1024

    @property
    def packing_cost(self) -> int:
        """The cost of packing one element, in multiply-adds."""
        return 32 if self.vector_bytes == 64 else 8

    def lanes(self, dtype: DType) -> int:
        """The number of elements in a vector.

        Narrow types have as many as float32, with which they mix.
        """
        return self.vector_bytes // max(dtype.itemsize, 4)

    def panel(self, dtype: DType, columns: int) -> int:
        """How many of a product's columns are summed in registers at once. A wide tile has few
        rows, which then never crowd one set of the cache."""
        widths = [n * self.lanes(dtype) for n in range(self.registers // 8, 1, -1)]
        return min(widths, key=lambda width: -(-columns // width) * (width + 1))

    def channels_last(self, dtype: DType) -> bool:
        return True

    def seconds(self, multiply_adds: float, operations: float, moved_bytes: float) -> float:
        """Arithmetic and memory traffic hardly overlap in products, and only partly elsewhere."""
        per_second = self.threads * CYCLES_PER_SECOND * 2 * (self.vector_bytes // 4)
        bandwidth = min(self.threads * BYTES_PER_SECOND_AND_THREAD, MOST_BYTES_PER_SECOND)
        arithmetic = (multiply_adds / 0.92 + operations * 0.7) / per_second
        return SECONDS_PER_KERNEL + arithmetic + moved_bytes / bandwidth

    def slicing_seconds(
        self, operands: int, iterations: int, moved_bytes: int, in_python: bool
    ) -> float:
        copying = replace(self, threads=1).seconds(0, 0, moved_bytes)
        calls = iterations if in_python else 1
        return copying + calls * (SECONDS_PER_ITERATION + SECONDS_PER_OPERAND * operands)


@dataclass(frozen=True)
class GpuTarget(Target):
    cached_bytes = 16 * 2**20
    alignment = 256  # as TensorRT wants
    library_products = True

    tf32: bool = False
    blas_workspace: int = 0
    paging_bytes: int = 0
    threads: int = 1

    @property
    def library_bytes(self) -> int:
        return self.blas_workspace

    def product_gain(self, dtype: DType) -> float:
        """How many times faster tensor cores make contractions of this type."""
        if dtype == FLOAT32 and not self.tf32:
            return 1
        return TENSOR_CORE_GAIN.get(dtype, 1)

    def channels_last(self, dtype: DType) -> bool:
        """cuDNN wants channels last for tensor cores, and channels first otherwise."""
        return self.product_gain(dtype) > 1

    def seconds(self, multiply_adds: float, operations: float, moved_bytes: float) -> float:
        arithmetic = (multiply_adds + operations) / GPU_OPERATIONS_PER_SECOND
        return SECONDS_PER_LAUNCH + max(arithmetic, moved_bytes / GPU_BYTES_PER_SECOND)

    def slicing_seconds(
        self, operands: int, iterations: int, moved_bytes: int, in_python: bool
    ) -> float:
        return self.seconds(0, 0, moved_bytes) + iterations * SECONDS_PER_LAUNCH * operands

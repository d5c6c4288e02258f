"""Which element types each operator runs on, by the registry of ONNX Runtime's CPU provider."""

from functools import cache

from refold.ir.dtypes import DType, widened
from refold.onnx.exporter.proto import OPSET, extra

_SPELLINGS = {"float32": "float", "float64": "double"}


class NoKernel(Exception):
    """Gives up a rule, whose operator does not run on this type."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype


def require_kernel(operator: str, dtype: DType) -> None:
    """Raises NoKernel if the operator cannot run on this type.

    Where it has no kernel for float16, ONNX Runtime itself casts to float32.
    """
    name = widened(dtype).name
    if (operator, f"tensor({_SPELLINGS.get(name, name)})") not in _kernels():
        raise NoKernel(dtype)


@cache
def _kernels() -> set[tuple[str, str]]:
    """Each operator, with each type that its data may have."""
    found = set()
    for kernel in extra("onnxruntime.capi.onnxruntime_pybind11_state").get_all_opkernel_def():
        first, last = kernel.version_range
        is_standard = kernel.provider == "CPUExecutionProvider" and kernel.domain == ""
        if is_standard and first <= OPSET <= last:
            # The data's type variable is T, T1 or V; those of indices and results sort after it.
            variables = sorted(name for name in kernel.type_constraints if name[0] in "TV")
            found |= {
                (kernel.op_name, t) for v in variables[:1] for t in kernel.type_constraints[v]
            }
    return found

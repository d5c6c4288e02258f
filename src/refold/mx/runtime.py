"""MXNet's build options, by which scripts ask what they can use."""

from typing import NamedTuple

from refold.mx.compat.messages import require_known
from refold.mx.context import num_gpus

__all__ = ["Feature", "Features", "feature_list"]

_ALWAYS = "DIST_KVSTORE INT64_TENSOR_SIZE LAPACK"
_WITH_A_GPU = "CUDA CUDNN NCCL"
# Libraries and options of MXNet's own kernels, which Refold does not have.
_NEVER = """
    BLAS_APPLE BLAS_ATLAS BLAS_MKL BLAS_OPEN CAFFE CPU_AVX CPU_AVX2 CPU_SSE CPU_SSE2 CPU_SSE3
    CPU_SSE4A CPU_SSE4_1 CPU_SSE4_2 CUDA_RTC CXX14 DEBUG F16C JEMALLOC MKLDNN OPENCV OPENMP PROFILER
    SIGNAL_HANDLER SSE TENSORRT TVM_OP
"""


class Feature(NamedTuple):
    name: str
    enabled: bool


def feature_list() -> list[Feature]:
    groups = {_ALWAYS: True, _WITH_A_GPU: num_gpus() > 0, _NEVER: False}
    return [Feature(name, enabled) for names, enabled in groups.items() for name in names.split()]


class Features(dict[str, Feature]):
    def __init__(self) -> None:
        super().__init__((feature.name, feature) for feature in feature_list())

    def is_enabled(self, feature_name: str) -> bool:
        require_known([feature_name.upper()], self, "feature")
        return self[feature_name.upper()].enabled

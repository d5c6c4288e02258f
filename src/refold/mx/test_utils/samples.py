"""Data for tests and tutorials. The random draws are NumPy's, so `numpy.random.seed` fixes them."""

from pathlib import Path
from typing import Any

import numpy as np

from refold.ir.dtypes import Array
from refold.mx import downloads
from refold.mx.context import Context
from refold.mx.formats.idx import read_pair
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray, require_dense

__all__ = [
    "download",
    "get_mnist",
    "rand_ndarray",
    "rand_shape_2d",
    "rand_shape_3d",
    "rand_shape_nd",
    "random_arrays",
]

_MNIST = "http://data.mxnet.io/data/mnist"


def _shape(most: tuple[int, ...], allow_zero_size: bool) -> tuple[int, ...]:
    return tuple(int(np.random.randint(not allow_zero_size, size + 1)) for size in most)


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> Any:
    return _shape((dim0, dim1), allow_zero_size)


def rand_shape_3d(
    dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False
) -> Any:
    return _shape((dim0, dim1, dim2), allow_zero_size)


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> Any:
    return _shape((dim,) * num_dim, allow_zero_size)


def random_arrays(*shapes: Any) -> Any:
    """Normal draws in NumPy: an array for one shape, and a list for several."""
    arrays = [np.asarray(np.random.standard_normal(shape), np.float32) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def rand_ndarray(
    shape: Any,
    stype: str = "default",
    density: float | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Uniform between 0 and 1, in the share `density` of its rows; the others are 0."""
    require_dense(stype)
    values = np.random.random_sample(shape)
    if density is not None:
        values[np.random.random_sample(len(values)) >= density] = 0
    return array(values, ctx, dtype)


def download(
    url: str,
    fname: str | None = None,
    dirname: str | None = None,
    overwrite: bool = False,
    retries: int = 5,
) -> str:
    target = Path(dirname or ".", fname or url.rpartition("/")[2])
    return downloads.download(url, target, overwrite, retries=retries)


def get_mnist() -> dict[str, Array]:
    """From the four compressed files in the current folder, which it fetches if they are absent."""
    found = {}
    for part, stem in (("train", "train"), ("test", "t10k")):
        names = f"{stem}-images-idx3-ubyte.gz", f"{stem}-labels-idx1-ubyte.gz"
        images, labels = read_pair(*(download(f"{_MNIST}/{name}") for name in names))
        found[f"{part}_data"] = images[:, None] / np.float32(255)
        found[f"{part}_label"] = labels.astype(np.int8)
    return found

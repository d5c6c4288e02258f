"""Data for tests and tutorials. The random draws are NumPy's, so `numpy.random.seed` fixes them."""

from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.base import data_dir
from refold.mx.context import Context
from refold.mx.formats import downloads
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
    """Returns normal draws in NumPy: an array for one shape, and a list for several."""
    arrays = [np.asarray(np.random.standard_normal(shape), np.float32) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def rand_ndarray(
    shape: Any,
    stype: str = "default",
    density: float | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Returns an array that is uniform between 0 and 1 in the share `density` of its rows, and 0 in
    the others."""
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
    sha1_hash: str | None = None,
) -> str:
    """Returns the name of a file that is there already, or fetches it, which needs its hash."""
    target = Path(dirname or ".", fname or url.rpartition("/")[2])
    return downloads.download(url, target, overwrite, sha1_hash, retries)


def get_mnist() -> dict[str, Array]:
    """Reads MNIST's four files from the current folder, or from where Gluon keeps them."""
    found = {}
    for part, stem in (("train", "train"), ("test", "t10k")):
        names = f"{stem}-images-idx3-ubyte", f"{stem}-labels-idx1-ubyte"
        images, labels = read_pair(*map(_mnist_file, names))
        found[f"{part}_data"] = images[:, None] / np.float32(255)
        found[f"{part}_label"] = labels.astype(np.int8)
    return found


def _mnist_file(name: str) -> Path:
    usual = Path(data_dir(), "datasets", "mnist").expanduser()
    for folder in Path(), usual:
        for path in folder / f"{name}.gz", folder / name:
            if path.is_file():
                return path
    raise Error(
        f"get_mnist needs {name}.gz or {name} in the current folder or in {usual}. Refold "
        "downloads no data set: put the file there"
    )

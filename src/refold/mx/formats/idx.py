"""IDX files, in which MNIST and its relatives come. They may be compressed with gzip."""

import math
import struct

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.formats.files import FileName, reading


def read_pair(image_file: FileName, label_file: FileName) -> tuple[Array, Array]:
    """Returns the pictures [count, height, width] and their labels, as bytes."""
    images, labels = _read(image_file, rank=3), _read(label_file, rank=1)
    if len(images) != len(labels):
        raise Error(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels"
        )
    return images, labels


def _read(name: FileName, rank: int) -> Array:
    with reading(name, unzip=True) as file:
        content, start = file.read(), 4 + 4 * rank
        magic, *shape = struct.unpack_from(f">{rank + 1}I", content.ljust(start, b"\0"))
        if magic != 0x800 + rank or len(content) != start + math.prod(shape):
            raise Error(f"it is not a whole IDX file of bytes in {rank} dimensions")
        return np.frombuffer(content, np.uint8, offset=start).reshape(shape)

"""`mx.io`: iterators over batches."""

from refold.mx.io.arrays import CSVIter, MNISTIter, NDArrayIter
from refold.mx.io.batches import DataBatch, DataDesc, DataIter
from refold.mx.io.images import ImageDetRecordIter, ImageRecordIter, ImageRecordUInt8Iter
from refold.mx.io.wrappers import PrefetchingIter, ResizeIter

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataDesc",
    "DataIter",
    "ImageDetRecordIter",
    "ImageRecordIter",
    "ImageRecordUInt8Iter",
    "MNISTIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
]

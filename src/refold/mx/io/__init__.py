"""`mx.io`: iterators over batches."""

from refold.mx.io.arrays import CSVIter, MNISTIter, NDArrayIter
from refold.mx.io.batches import DataBatch, DataDesc, DataIter
from refold.mx.io.images import ImageRecordIter
from refold.mx.io.wrappers import PrefetchingIter, ResizeIter

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataDesc",
    "DataIter",
    "ImageRecordIter",
    "MNISTIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
]

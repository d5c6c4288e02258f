"""Data sets of pictures, from files that are already here. A picture is bytes of height x width x
channels. `transform` takes a picture and its label, and gives the sample."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import INT32, UINT8, Array
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.formats import idx, lists
from refold.mx.formats.files import FileName, as_path
from refold.mx.gluon.data.dataset import Dataset, RecordFileDataset, Transform, labelled
from refold.mx.gluon.data.public import PublicDataset
from refold.mx.image.functions import imdecode, imread
from refold.mx.ndarray.conversion import as_chosen
from refold.mx.ndarray.creation import array
from refold.mx.recordio import unpack


class MNIST(PublicDataset):
    _folder = "mnist"

    def __init__(
        self, root: FileName | None = None, train: bool = True, transform: Transform = None
    ) -> None:
        self._train = train
        super().__init__(root, transform)

    def _get_data(self) -> None:
        part = "train" if self._train else "t10k"
        names = f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"
        images, labels = idx.read_pair(*[self._find(f"{name}.gz", name) for name in names])
        self._data, self._label = (
            as_chosen(array(images[..., None], dtype=UINT8)),
            labels.astype(INT32),
        )


class FashionMNIST(MNIST):
    _folder = "fashion-mnist"


class CIFAR10(PublicDataset):
    """CIFAR-10, read from the archive of its binary edition or from the files in that archive."""

    _folder, _archive, _inner = "cifar10", "cifar-10-binary.tar.gz", "cifar-10-batches-bin"
    _labels, _chosen_label = 1, 0  # a record is its labels, then the planes of its picture

    def __init__(
        self, root: FileName | None = None, train: bool = True, transform: Transform = None
    ) -> None:
        self._train = train
        super().__init__(root, transform)

    def _file_names(self) -> list[str]:
        return [f"data_batch_{n}.bin" for n in range(1, 6)] if self._train else ["test_batch.bin"]

    def _get_data(self) -> None:
        records = np.concatenate([self._records(name) for name in self._file_names()])
        planes = records[:, self._labels :].reshape(-1, 3, 32, 32)
        self._data = as_chosen(array(planes.transpose(0, 2, 3, 1), dtype=UINT8))
        self._label = records[:, self._chosen_label].astype(INT32)

    def _records(self, name: str) -> Array:
        content, size = self._content(f"{self._inner}/{name}", self._archive), self._labels + 3072
        if not content or len(content) % size:
            raise Error(f"{name} in {self._root} is not made of whole records of {size} bytes")
        return np.frombuffer(content, UINT8).reshape(-1, size)


class CIFAR100(CIFAR10):
    """CIFAR-100. The labels are of 20 classes, or with `fine_label` of 100."""

    _folder, _archive, _inner = "cifar100", "cifar-100-binary.tar.gz", "cifar-100-binary"
    _labels = 2

    def __init__(
        self,
        root: FileName | None = None,
        fine_label: bool = False,
        train: bool = True,
        transform: Transform = None,
    ) -> None:
        self._chosen_label = int(fine_label)
        super().__init__(root, train, transform)

    def _file_names(self) -> list[str]:
        return ["train.bin" if self._train else "test.bin"]


class ImageRecordDataset(RecordFileDataset):
    """Pictures and labels from a `.rec` file. `flag` is 1 for colour and 0 for grey."""

    def __init__(self, filename: FileName, flag: int = 1, transform: Transform = None) -> None:
        super().__init__(filename)
        self._flag, self._transform = flag, transform

    def __getitem__(self, idx: int) -> Any:
        header, content = unpack(super().__getitem__(idx))
        return labelled(imdecode(content, self._flag), header.label, self._transform)


class ImageFolderDataset(Dataset):
    """Pictures in a folder for each class. `synsets` lists the classes, and `items` each
    picture's path and class number."""

    def __init__(self, root: FileName, flag: int = 1, transform: Transform = None) -> None:
        self._root, self._flag, self._transform = str(as_path(root).expanduser()), flag, transform
        self._exts = [".jpg", ".jpeg", ".png"]
        self._list_images(self._root)

    def _list_images(self, root: str) -> None:
        if not Path(root).is_dir():
            raise Error(f"cannot list the pictures in {root}: there is no such folder")
        self.synsets: list[str] = []
        self.items: list[tuple[str, int]] = []
        skipped = []
        for entry in sorted(Path(root).iterdir()):
            if not entry.is_dir():
                skipped.append(entry)
                continue
            for path in sorted(entry.iterdir()):
                if path.suffix.lower() in self._exts:
                    self.items.append((str(path), len(self.synsets)))
                else:
                    skipped.append(path)
            self.synsets.append(entry.name)
        if skipped:
            warnings.warn(
                f"skipping {len(skipped)} files, such as {skipped[0]}: a picture must be "
                f"{', '.join(self._exts)} and lie in the folder of its class",
                stacklevel=3,
            )

    def __getitem__(self, idx: int) -> Any:
        path, label = self.items[idx]
        return labelled(imread(path, self._flag), label, self._transform)

    def __len__(self) -> int:
        return len(self.items)


class ImageListDataset(Dataset):
    """Pictures under `root`. `imglist` is the name of a `.lst` file there, or a list whose entries
    are the labels and then the path."""

    def __init__(self, root: FileName = ".", imglist: Any = None, flag: int = 1) -> None:
        self._root, self._flag = as_path(root).expanduser(), flag
        if isinstance(imglist, list):
            self._items = [(entry[-1], np.ravel(entry[:-1])) for entry in imglist]
        elif isinstance(imglist, str | Path):
            self._items = [(x.name, x.label) for x in lists.read_list(self._root / imglist)]
        else:
            raise InvalidValue(f"imglist must be a file's name or a list, not {imglist!r}")

    def __getitem__(self, idx: int) -> Any:
        name, label = self._items[idx]
        return imread(self._root / name, self._flag), as_chosen(array(label))

    def __len__(self) -> int:
        return len(self._items)

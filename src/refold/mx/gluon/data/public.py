"""Public data sets, whose files must be here already."""

import tarfile
import zipfile
from pathlib import Path
from typing import BinaryIO

from refold.errors import Error
from refold.mx.base import data_dir
from refold.mx.formats.files import FileName, reading
from refold.mx.gluon.data.dataset import Transform, _DownloadedDataset


class PublicDataset(_DownloadedDataset):
    _folder = ""  # its usual place among MXNet's data sets

    def __init__(self, root: FileName | None, transform: Transform) -> None:
        usual = Path(data_dir(), "datasets", self._folder)
        super().__init__(usual if root is None else root, transform)

    def _find(self, *names: str) -> Path:
        for name in names:
            if (path := Path(self._root, name)).is_file():
                return path
        raise Error(
            f"{type(self).__name__} needs {' or '.join(names)} in {self._root}. Refold downloads "
            "no data set: put the file there, or pass its folder as root"
        )

    def _content(self, member: str, archive: str) -> bytes:
        """Reads a file of an archive, which may have been unpacked, with or without its folder."""
        path = self._find(Path(member).name, member, archive)
        if path.name != archive:
            return path.read_bytes()
        with reading(path, unzip=True) as file:
            try:
                return _unpacked(file, member, is_zip=path.suffix == ".zip")
            except (KeyError, tarfile.TarError, zipfile.BadZipFile):
                raise Error(f"it is not a whole archive with {member} in it") from None


def _unpacked(file: BinaryIO, member: str, is_zip: bool) -> bytes:
    if is_zip:
        return zipfile.ZipFile(file).read(member)
    with tarfile.open(fileobj=file) as members:
        found = members.extractfile(member)
        return found.read() if found else b""

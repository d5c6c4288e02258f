"""Finds a model's files, in a folder or on the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from refold.errors import Error

HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)


@dataclass(frozen=True)
class Repository:
    name: str
    options: dict[str, Any]  # some of HUB_OPTIONS

    def require_a_model(self, gguf_file: str | None) -> None:
        """Names the usual mistakes in a path, which transformers would report obscurely."""
        path = Path(self.name)
        if path.is_file():
            hint = f", and gguf_file={path.name!r}" if path.suffix.lower() == ".gguf" else ""
            raise Error(f"{path} is a file; give its folder, {str(path.parent)!r}{hint}")
        if not path.exists() and (path.is_absolute() or self.name.startswith(".")):
            raise Error(f"there is no folder {self.name}")
        found = sorted(file.name for file in path.glob("*.gguf"))
        if found and gguf_file is None and not self.find("config.json"):
            raise Error(f"{path} has no config.json; to load GGUF, give gguf_file={found[0]!r}")

    def find(self, file: str) -> Path | None:
        if Path(file).is_absolute():
            return Path(file) if Path(file).is_file() else None
        found = cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False, **self.options
        )
        return Path(found) if found else None

    def file(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise Error(f"{self.name} has no file {file}")
        return found

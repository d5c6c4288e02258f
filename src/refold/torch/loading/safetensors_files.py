"""The weights in safetensors files, as stored weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from refold.errors import Error
from refold.ir.dtypes import DTYPES, FLOAT32, UINT8
from refold.ir.types import TensorType
from refold.support.placeholders import File
from refold.torch.decoding import FLOATS
from refold.torch.loading.repositories import Repository
from refold.torch.loading.storage import Part, Storage
from refold.torch.loading.weights import weight_at

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FP8 = "F8_E4M3"
_TYPES = {dtype.code.upper(): dtype for dtype in DTYPES} | {FP8: UINT8}


def weights_in(repository: Repository, quantisation: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the weights by their names in the files. Scales become part of their weights."""
    if (method := quantisation.get("quant_method")) not in (None, "fp8", "mxfp4"):
        raise Error(
            f"{repository.name} is quantised by {method}, and load_pretrained reads only fp8 and "
            "mxfp4 from safetensors; load it with from_pretrained"
        )
    parts, kinds = dict[str, Part](), dict[str, str]()
    for path in _files(repository):
        for name, kind, part in _arrays(path):
            parts[name], kinds[name] = part, kind

    weights = {}
    for name in [name for name, kind in kinds.items() if kind == FP8]:
        place = Storage(name, "fp8", (parts.pop(name), _scales(parts, name, f"{name}_scale_inv")))
        _require_blocks(place, quantisation.get("weight_block_size"))
        weights[name] = weight_at(place)
    for name in [name for name in parts if method == "mxfp4" and name.endswith("_blocks")]:
        codes, stem = parts.pop(name), name.removesuffix("_blocks")
        *rows, blocks, size = codes.type.shape
        both = codes.reshaped((*rows, blocks * size)), _scales(parts, name, f"{stem}_scales")
        weights[stem] = weight_at(Storage(name, "mxfp4", both)).transpose(-1, -2)
    return weights | {name: weight_at(Storage(name, FLOATS, (x,))) for name, x in parts.items()}


def _files(repository: Repository) -> list[Path]:
    if single := repository.find(SINGLE):
        return [single]
    if (index := repository.find(INDEX)) is None:
        raise Error(
            f"{repository.name} has neither {SINGLE} nor {INDEX}; for a GGUF file, give gguf_file"
        )
    shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return [repository.file(shard) for shard in sorted(shards)]


def _arrays(path: Path) -> list[tuple[str, str, Part]]:
    """Returns the name, the file's name for the type, and the place of each array."""
    file = File(path)
    try:
        with safe_open(path, "numpy") as header:
            slices = [(name, header.get_slice(name)) for name in header.offset_keys()]
            listed = [(name, x.get_dtype(), tuple(x.get_shape())) for name, x in slices]
    except SafetensorError as error:
        raise Error(f"{path} is cut short, or is no safetensors file: {error}") from None
    # The package has checked that the arrays follow one another up to the end of the file.
    found, offset = [], path.stat().st_size
    for name, kind, shape in reversed(listed):
        if kind not in _TYPES:
            raise Error(f"{name}, in {path}, has the type {kind}, which Refold cannot decode")
        type = TensorType(shape, _TYPES[kind])
        offset -= type.nbytes
        found.append((name, kind, Part.at(file, offset, type)))
    return found


def _scales(parts: dict[str, Part], weight: str, name: str) -> Part:
    if name not in parts:
        raise Error(f"{weight} is quantised, but the files have no {name}")
    return parts.pop(name)


def _require_blocks(place: Storage, block: list[int] | None) -> None:
    codes, scales = (part.type for part in place.parts)
    covered = [n * size for n, size in zip(scales.shape[-2:], block or (), strict=False)]
    if tuple(covered) != codes.shape[-2:] or scales.dtype.kind != FLOAT32.kind:
        raise Error(
            f"{place} has the shape {codes.shape} and scales of {scales}, but load_pretrained "
            f"needs a float for each whole block of weight_block_size, which is {block}"
        )

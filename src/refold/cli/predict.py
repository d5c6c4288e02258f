"""`refold predict`: arrays in, arrays out."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from refold.cli.model import Files, Model, Named
from refold.cli.terminal import Rows, progress_bar, say
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.messages import listing
from refold.mx.formats.files import reading, writing

_MAGIC = b"\x93NUMPY", b"PK"


def predict(
    files: Files, sources: Sequence[tuple[str, Path]], dtypes: Named[str], output: Path | None
) -> None:
    model = Model(files)
    names = _distinct(model.symbol.list_outputs())
    if output:
        files.require_writable(output, *[path for _, path in sources])
        if output.suffix not in (".npy", ".npz"):
            raise Error(f"--output must end in .npy or .npz, unlike {output}")
        if output.suffix == ".npy" and len(names) > 1:
            raise Error(f"an .npy file holds one array, so use .npz for {listing(names)}")
    inputs = model.by_name([x for source in sources for x in _read(*source, model)], "--input")
    model.require_params(inputs)
    with progress_bar() as advance:
        advance("Predicting", None)
        shapes = [(name, array.shape) for name, array in inputs.items()]
        executor, unset = model.job(shapes, dtypes, inference=True).bind()
        if missing := unset.keys() - inputs.keys():
            raise Error(f"give --input for {listing(sorted(missing))}")
        for name, array in unset.items():
            values = inputs.pop(name)
            array[...] = values
            _require_kept(name, values, np.asarray(array))
        outputs = dict(zip(names, map(np.asarray, executor.forward()), strict=True))

    if output:
        _write(output, outputs)
    rows = Rows("output", "shape", "type", ">least", ">mean", ">greatest")
    for name, x in outputs.items():
        figures = (x.min(), x.mean(dtype=float), x.max()) if x.size else ()
        rows.add(name, "x".join(map(str, x.shape)), str(x.dtype), *[f"{n:.4g}" for n in figures])
    rows.show()
    say(f"Wrote {output}" if output else "Give --output to save them.")


def _read(name: str, path: Path, model: Model) -> list[tuple[str, Array]]:
    """Reads named arrays from a file. An archive gives those named like inputs, or its only one."""
    with reading(path) as file:
        if not file.read(8).startswith(_MAGIC):
            raise Error("it is not an .npy or .npz file")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                arrays = [(name, loaded)]
            elif keys := [key for key in loaded if key in ([name] if name else model.variables)]:
                arrays = [(key, loaded[key]) for key in keys]
            elif len(loaded) == 1:
                arrays = [(name, array) for array in loaded.values()]
            else:
                raise Error(f"it has {listing(loaded)}, but the inputs are {listing(model.inputs)}")
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise Error(str(error)) from None
        if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for _, x in arrays):
            raise Error("it holds something other than real numbers")
        if empty := [x.shape for _, x in arrays if not x.size]:
            raise Error(f"it holds an empty array, of shape {empty[0]}")
        return arrays


def _require_kept(name: str, given: Array, converted: Array) -> None:
    """Raises Error if converting an input changed it, other than by rounding to a narrower
    float."""
    if given.dtype.kind == "f" and converted.dtype.kind == "f":
        changed = np.isfinite(given) & ~np.isfinite(converted)
    else:
        with np.errstate(invalid="ignore"):  # the second test is exact where float64 is not
            changed = (converted != given) | (converted.astype(given.dtype) != given)
    if changed.any():
        raise Error(
            f"input {name!r} is {converted.dtype}, which cannot hold {given[changed][0]}; "
            "choose another type with --dtype, or convert the file"
        )


def _distinct(names: Sequence[str]) -> list[str]:
    """Numbers the names that repeat, since the members of an archive need distinct ones."""
    return [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names)]


def _write(path: Path, outputs: Mapping[str, Array]) -> None:
    with writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez takes some names for its options
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)

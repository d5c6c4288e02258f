"""The model that a command is given: finding its files, and fitting it to its inputs."""

import glob
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.types import Shape
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.messages import listing, require_known
from refold.mx.executor import Executor
from refold.mx.graph.labels import label_names
from refold.mx.symbol.checkpoints import epoch_file, read_params
from refold.mx.symbol.creation import load
from refold.mx.symbol.exporting import without_labels
from refold.mx.symbol.symbol import Symbol
from refold.plan import Plan

_T = TypeVar("_T")
Named = Iterable[tuple[str, _T]]

_SUFFIX = "-symbol.json"


class Files(NamedTuple):
    """The files of a checkpoint."""

    symbol: Path
    params: Path | None

    @property
    def name(self) -> str:
        """The model's name. A checkpoint that is only called "model" goes by its folder's name."""
        name = self.symbol.name.removesuffix(_SUFFIX).removesuffix(".json")
        folder = self.symbol.absolute().parent.name
        return folder if name == "model" and folder else name

    def require_writable(self, output: Path, *also_read: Path) -> None:
        """Raises Error if `output` has no folder or is read by the command.

        Call it before long work.
        """
        if not output.parent.is_dir():
            raise Error(f"cannot save {output}: there is no folder {output.parent}")
        if output.resolve() in [path.resolve() for path in (*self, *also_read) if path]:
            raise Error(f"cannot save {output}: this command reads that file")


def find_files(model: str, params: Path | None, epoch: int | None) -> Files:
    """Finds a model's symbol, and its parameters: those given, an epoch's, or the last epoch's."""
    symbol = _find_symbol(model)
    prefix = str(symbol).removesuffix(_SUFFIX).removesuffix(".json")
    if epoch is not None:
        if params:
            raise Error("give a parameter file or --epoch, not both")
        return Files(symbol, Path(epoch_file(prefix, epoch)))
    epochs = {
        int(number[1]): path
        for path in symbol.parent.glob(f"{glob.escape(Path(prefix).name)}-*.params")
        if (number := re.fullmatch(r"-(\d+)", path.stem.removeprefix(Path(prefix).name)))
    }
    if params is None and epochs:
        params = epochs[max(epochs)]
    return Files(symbol, params)


def _find_symbol(model: str) -> Path:
    path, prefixed = Path(model), Path(model + _SUFFIX)
    if prefixed.is_file() and not path.is_file():
        return prefixed
    if path.is_dir():
        found = sorted(path.glob(f"*{_SUFFIX}"))
        if len(found) != 1:
            names = listing([file.name for file in found])
            raise Error(f"{model} must hold one *{_SUFFIX} file, but has {names}")
        return found[0]
    if not path.exists():
        raise Error(f"there is no model {model}: neither that file nor {prefixed} exists")
    return path


class Model:
    """A symbol, and the parameters that it uses, if it has a file of them."""

    def __init__(self, files: Files) -> None:
        self.files, self.symbol = files, load(files.symbol)
        self.variables = self.symbol.list_inputs()
        self.labels = set(label_names(self.symbol._net))
        used = set(self.variables) - self.labels
        groups = read_params(files.params) if files.params else ()
        self.params = {name: x for group in groups for name, x in group.items() if name in used}

    @cached_property
    def inputs(self) -> list[str]:
        """The arguments that look like data: those with no parameter, or else the first."""
        unset = [name for name in self.symbol.list_arguments() if name not in self.params]
        unset = [name for name in unset if name not in self.labels]
        if self.params:
            return unset
        return [name for name in unset if re.fullmatch(r"data\d*", name)] or unset[:1]

    def by_name(self, given: Named[_T], option: str) -> dict[str, _T]:
        """Keys an option's values by input.

        A value without a name is for the model's only input.
        """
        named: dict[str, _T] = {}
        for name, value in given:
            if not name and len(self.inputs) != 1:
                raise Error(
                    f"{option} needs NAME= before it; the inputs are {listing(self.inputs)}"
                )
            if (name := name or self.inputs[0]) in named:
                raise Error(f"{option} is given twice for {name!r}")
            named[name] = value
        require_known(named, list(dict.fromkeys(self.inputs + self.variables)), "input")
        return named

    def require_params(self, given: Iterable[str]) -> None:
        """Raises Error unless every variable is a parameter, a label or one of the `given`
        inputs."""
        known = {*self.params, *self.labels, *given}
        if missing := [name for name in self.variables if name not in known]:
            if not self.files.params:
                raise Error(
                    f"{self.files.symbol} has no parameter file beside it; name one after it"
                )
            raise Error(f"{listing(missing)}: neither given as input nor in {self.files.params}")

    def job(
        self, shapes: Named[Shape], dtypes: Named[str], inference: bool, joint: bool = False
    ) -> "Job":
        types = {name: as_dtype(kind) for name, kind in self.by_name(dtypes, "--dtype").items()}
        job = Job(self, self.by_name(shapes, "--shape"), types, inference, joint)
        if not job.shapes:
            try:
                job.symbol._infer_all(*job.signature)
            except Error as error:
                if not self.inputs or "cannot infer" not in str(error):
                    raise
                example = f"--shape {self.inputs[0]}=16,3,224,224"
                raise Error(f"give the shape of {listing(self.inputs)}, as in {example}") from None
        return job


@dataclass(frozen=True)
class Job:
    """One kind of step of a model, on inputs of given shapes."""

    model: Model
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, Any]
    inference: bool
    joint: bool

    def __str__(self) -> str:
        inputs = ", ".join(f"{n} {'x'.join(map(str, shape))}" for n, shape in self.shapes.items())
        if self.inference:
            kind = "inference"
        elif self.joint:
            kind = "joint training step"
        else:
            kind = "training step"
        return f"{kind} on {inputs}" if inputs else kind

    @cached_property
    def symbol(self) -> Symbol:
        symbol = self.model.symbol
        return Symbol(without_labels(symbol._net).heads) if self.inference else symbol

    @property
    def inputs(self) -> set[str]:
        """What is fed in, and so gets no gradient."""
        given = self.shapes.keys() - self.model.params.keys()
        return {*(given or self.model.inputs), *self.model.labels}

    @property
    def signature(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shapes and the types that are known, for the variables of `symbol`."""
        params, used = self.model.params, set(self.symbol.list_inputs())
        shapes = {name: x.shape for name, x in params.items()} | dict(self.shapes)
        dtypes = {name: x.dtype for name, x in params.items()} | dict(self.dtypes)
        return (
            {name: shape for name, shape in shapes.items() if name in used},
            {name: dtype for name, dtype in dtypes.items() if name in used},
        )

    @property
    def _requests(self) -> dict[str, str]:
        learning = set() if self.inference else set(self.symbol.list_arguments()) - self.inputs
        return dict.fromkeys(learning, "write")

    def plan(self) -> Plan:
        shapes, dtypes = self.signature
        return self.symbol.plan(self._requests, self.joint, dtypes, **shapes)

    def bind(self) -> tuple[Executor, dict[str, Any]]:
        """An executor that has taken over the model's parameters, and its other arrays by name."""
        shapes, dtypes = self.signature
        executor = self.symbol.simple_bind(None, self._requests, dtypes, **shapes)
        names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        unset = {}
        for name, array in zip(names, executor.arg_arrays + executor.aux_arrays, strict=True):
            if name in self.model.params and name not in self.shapes:
                array[...] = self.model.params[name]
                self.model.params[name] = array  # frees the second copy
            elif name:  # a label that inference does not read has none
                unset[name] = array
        return executor, unset


def fill_at_random(arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Fills arrays from 0 to 1, which suits pixels, indices and variances alike.

    Returns the values.
    """
    generator = np.random.default_rng(0)
    for array in arrays.values():
        array[...] = generator.random(array.shape, np.float32)
    return {name: array._values for name, array in arrays.items()}

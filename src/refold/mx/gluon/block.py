"""Running an exported model through Gluon's interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refold.errors import Error
from refold.ir.dtypes import FLOAT16
from refold.mx.checkpoints import Params, read_params, save_checkpoint
from refold.mx.context import Context, usable
from refold.mx.dtypes import as_dtype
from refold.mx.executor import copy_into
from refold.mx.formats.files import FileName
from refold.mx.io.batches import DataBatch, DataDesc
from refold.mx.messages import listing
from refold.mx.module.module import Module
from refold.mx.ndarray.creation import save
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.nodes import Net
from refold.mx.refusals import GLUON, refuse
from refold.mx.symbol.creation import Group, load, var
from refold.mx.symbol.symbol import Symbol


class _BlockParameter:
    def __init__(self, name: str, find: Callable[[], Params]) -> None:
        self.name, self._find = name, find

    def data(self, ctx: Context | None = None) -> NDArray:
        if (array := self._find().get(self.name)) is None:
            raise Error(f"parameter {self.name!r} has no value yet; call load_parameters")
        return array

    def set_data(self, data: NDArray) -> None:
        copy_into(self._find(), {self.name: data}, "parameter")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data().shape


class _Parameters(dict[str, _BlockParameter]):
    def __init__(self, block: SymbolBlock) -> None:
        names = block._parameter_names
        super().__init__({name: _BlockParameter(name, block._arrays) for name in names})
        self.load, self.reset_ctx = block.load_parameters, block.reset_ctx


def _batch_norm_parameters(net: Net) -> set[str]:
    norms = [node for node in net.nodes if node.op and node.op.name == "BatchNorm"]
    return {source.name for node in norms for source, _ in node.inputs[1:]}


class SymbolBlock:
    """A graph with its parameters, as a function of arrays of any shapes. For inference only."""

    def __init__(
        self,
        outputs: Symbol | Sequence[Symbol],
        inputs: Symbol | Sequence[Symbol],
        params: Any = None,
    ) -> None:
        self._symbol = outputs if isinstance(outputs, Symbol) else Group(outputs)
        self._names = [str(variable.name) for variable in inputs]
        self._start({name: given.data() for name, given in (params or {}).items()}, None)

    @staticmethod
    def imports(
        symbol_file: FileName,
        input_names: str | Sequence[str],
        param_file: FileName | None = None,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> SymbolBlock:
        names = [input_names] if isinstance(input_names, str) else input_names
        block = SymbolBlock(load(symbol_file), list(map(var, names)))
        if ctx is not None:
            block.reset_ctx(ctx)
        if param_file is not None:
            block.load_parameters(param_file)
        return block

    def _start(self, arrays: Params, ctx: Any) -> None:
        """It runs in the first of several contexts."""
        contexts = ctx if isinstance(ctx, Sequence) and ctx else [ctx]
        self._context, *_ = map(usable, contexts)
        self._module = Module(self._symbol, self._names, None, context=self._context)
        self._module._loaded = arrays, {}

    def reset_ctx(self, ctx: Context | Sequence[Context]) -> None:
        self._start(self._arrays(), ctx)

    def load_parameters(self, filename: FileName, ctx: Any = None, **leniency: Any) -> None:
        """The file must hold every parameter of the graph, and may hold more."""
        arguments, states = read_params(filename)
        arrays = arguments | states
        if missing := [name for name in self._parameter_names if name not in arrays]:
            raise Error(
                f"{filename} has no parameter {listing(missing)}; "
                "if one of them is an input, list it in input_names"
            )
        self._start(arrays, ctx or self._context)

    def _complete_arrays(self) -> Params:
        return {name: parameter.data() for name, parameter in self.collect_params().items()}

    def save_parameters(self, filename: FileName, deduplicate: bool = False) -> None:
        save(filename, self._complete_arrays())

    load_params, save_params = load_parameters, save_parameters

    def export(self, path: FileName, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Writes the checkpoint that `imports` and `Module.load` read."""
        arguments = self._complete_arrays()
        states = {name: arguments.pop(name) for name in self._module._aux_names}
        save_checkpoint(path, epoch, self._symbol, arguments, states, remove_amp_cast)

    def cast(self, dtype: Any) -> None:
        """Converts the parameters, after which it takes inputs of that type. BatchNorm keeps its
        own in float32 for float16."""
        target, net = as_dtype(dtype), self._symbol._net.copy({})
        kept = _batch_norm_parameters(net) if target == FLOAT16 else set()
        arrays = {
            name: array.astype("float32" if name in kept else target)
            for name, array in self._arrays().items()
        }
        for variable in net.variables:
            variable.attrs.pop("__dtype__", None)
        self._symbol = Symbol(net.heads)
        self._start(arrays, self._context)

    @property
    def _parameter_names(self) -> list[str]:
        return self._module._param_names + self._module._aux_names

    def _arrays(self) -> Params:
        arguments, states = self._module._current_params()
        return arguments | states

    def collect_params(self) -> _Parameters:
        return _Parameters(self)

    def hybridize(self, active: bool = True, **flags: Any) -> None:
        """It is always compiled."""

    def forward(self, *inputs: Any) -> Any:
        """New arrays: one, or a list of them. Given symbols, it gives a symbol."""
        if len(inputs) == len(self._names) and all(isinstance(x, Symbol) for x in inputs):
            return self._symbol(name=None, **dict(zip(self._names, inputs, strict=True)))
        if len(inputs) != len(self._names) or not all(isinstance(x, NDArray) for x in inputs):
            raise Error(f"this SymbolBlock takes an NDArray for each of {listing(self._names)}")
        module = self._module
        if not module.binded:
            pairs = zip(self._names, inputs, strict=True)
            module.bind([DataDesc(name, x.shape, x.dtype) for name, x in pairs], for_training=False)
        module.forward(DataBatch(inputs))
        outputs = [output.copy() for output in module.get_outputs()]
        return outputs[0] if len(outputs) == 1 else outputs

    def __call__(self, *inputs: Any) -> Any:
        return self.forward(*inputs)

    def initialize(self, *args: Any, **kwargs: Any) -> None:
        refuse("SymbolBlock.initialize", GLUON)

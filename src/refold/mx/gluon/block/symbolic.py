"""A block made from a symbol."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from refold.errors import Error
from refold.ir.dtypes import FLOAT16, FLOAT32, DType
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue
from refold.mx.compat.messages import listing
from refold.mx.compat.nested import regroup
from refold.mx.formats.files import FileName
from refold.mx.gluon.block.hybrid import HybridBlock, flatten
from refold.mx.gluon.parameter import Parameter, ParameterDict
from refold.mx.gluon.parameter.loading import Loading
from refold.mx.graph.inference import Inference
from refold.mx.graph.labels import label_names
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ndarray.conversion import takes_device
from refold.mx.symbol.checkpoints import read_params
from refold.mx.symbol.creation import Group, load, var
from refold.mx.symbol.symbol import Symbol


class SymbolBlock(HybridBlock):
    """A block that runs a symbol. The variables of `outputs` that are not `inputs` are its
    parameters: those of the same names in `params`, or new ones. It is always hybridized."""

    def __init__(self, outputs: Any, inputs: Any, params: Any = None) -> None:
        super().__init__()
        self._prefix, self._params = "", ParameterDict("", params)
        self._is_numpy = False  # its parameters go by the names in its graph
        is_alone = isinstance(outputs, list | tuple) and len(outputs) == 1
        heads, self._out_format = flatten(outputs[0] if is_alone else outputs, "output")
        listed = list(inputs) if isinstance(inputs, Symbol) else inputs
        variables, self._in_format = flatten(listed, "input")
        if not all(isinstance(x, Symbol) for x in (*heads, *variables)):
            raise InvalidType("the outputs and the inputs of a SymbolBlock must be Symbols")
        if made := [x.name for x in variables if x._net.heads[0].node.op]:
            raise FailedCheck(f"an input must be a variable, but {listing(made)} is not")
        net = self._with_parameters(Group(heads)._net, variables)
        self._cached_graph = self._graph = variables, Symbol(net.heads)
        common = len(os.path.commonprefix(list(self._params)))  # noqa: RUF071 (not paths)
        self._reg_params = {name[common:]: x for name, x in self._params.items()}

    def _with_parameters(self, net: Net, inputs: Sequence[Symbol]) -> Net:
        """Returns a copy of the net that reads each parameter's own variable, so that all uses of a
        parameter share one."""
        given = {x.name for x in inputs} | set(label_names(net))
        dtypes, states = _dtypes(net, inputs), set(net.states)
        replaced = {}
        for node in (*net.arguments, *net.states):
            if node.name in given:
                continue
            if (parameter := self._params._find(node.name)) is None:
                dtype, request = dtypes.get(node, FLOAT32), "null" if node in states else "write"
                parameter = self._params.get(
                    node.name, grad_req=request, dtype=dtype.type, allow_deferred_init=True
                )
                parameter._var = Symbol(SymbolNode(None, node.name, node.attrs).outputs)
                parameter.cast(parameter.dtype)
            replaced[node] = parameter.var()._only_output()
        return net.copy(replaced)

    @staticmethod
    @takes_device
    def imports(
        symbol_file: FileName,
        input_names: str | Sequence[str],
        param_file: FileName | None = None,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> SymbolBlock:
        """Makes a block from what `export` or a Module's checkpoint wrote. The parameter file may
        always hold more than the graph needs."""
        names = [input_names] if isinstance(input_names, str) else input_names
        block = SymbolBlock(load(symbol_file), list(map(var, names)))
        if param_file is not None:
            arrays, states = read_params(param_file)
            arrays |= states
            if not allow_missing and (missing := [x for x in block.params if x not in arrays]):
                raise FailedCheck(
                    f"{param_file} has no parameter {listing(missing)}; "
                    "if one of them is an input, list it in input_names"
                )
            Loading(ctx, True, True, True, "saved").fill(block.params._params, arrays, param_file)
        return block

    def __repr__(self) -> str:
        variables, outputs = self._graph
        return f"{type(self).__name__}(\n{outputs} : {len(variables)} -> {len(outputs)}\n)"

    def _clear_cached_op(self) -> None:
        self._cached_op = None

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """Returns the parameters by the names to save them under. An outermost SymbolBlock uses
        their full names, which MXNet can read back."""
        return super()._collect_params_with_prefix(prefix) if prefix else dict(self.params.items())

    @takes_device
    def load_parameters(
        self,
        filename: FileName,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = True,
        cast_dtype: bool = True,
        dtype_source: str | None = None,
    ) -> None:
        """Loads parameters from a file, which may hold more than the graph needs. A block that has
        no values yet takes the saved types."""
        has_values = any(parameter._data for parameter in self.params.values())
        source = dtype_source or ("current" if has_values else "saved")
        super().load_parameters(filename, ctx, allow_missing, ignore_extra, cast_dtype, source)

    def cast(self, dtype: Any) -> None:
        """Converts the parameters to `dtype`. BatchNorm keeps its parameters in float32 for
        float16."""
        _, outputs = self._graph
        kept = _batch_norm_parameters(outputs._net) if as_dtype(dtype) == FLOAT16 else ()
        for name, parameter in self.params.items():
            parameter.cast("float32" if name in kept else dtype)
        for node in outputs._net.variables:
            if node.name not in self.params:
                node.attrs.pop("__dtype__", None)
        self._clear_cached_op()

    def _on_numpy(self, inputs: tuple[Any, ...]) -> Any:
        return self.forward(*inputs)

    def forward(self, x: Any, *args: Any) -> Any:
        if (context := self._context_of(inputs := (x, *args))) is not None:
            with context:
                return self._call_cached_op(*inputs)
        (flat, form), (variables, outputs) = flatten(inputs, "input"), self._graph
        if form != self._in_format:
            names = listing([str(variable.name) for variable in variables])
            raise InvalidValue(f"this SymbolBlock takes one input for each of {names}")
        given = {name.name: x._only_output() for name, x in zip(variables, flat, strict=True)}
        net = outputs._net
        copy = net.copy({node: given.get(node.name, Output(node)) for node in net.variables})
        return regroup(list(Symbol(copy.heads)), self._out_format)


def _dtypes(net: Net, inputs: Sequence[Symbol]) -> dict[SymbolNode, DType]:
    """Infers element types from those that the variables and the inputs declare."""
    with suppress(Error):  # it is raised again, if the block is called
        declared = {x.name: x.infer_type_partial()[1][0] for x in inputs}
        inference = Inference(net)
        inference.solve_dtypes(
            {x: as_dtype(declared[x.name]) for x in net.variables if declared.get(x.name)}
        )
        found = {node: inference.slot(Output(node)).dtype for node in net.variables}
        return {node: dtype for node, dtype in found.items() if dtype is not None}
    return {}


def _batch_norm_parameters(net: Net) -> Collection[str]:
    norms = [node for node in net.nodes if node.op and "BatchNorm" in node.op.name]
    return {source.name for node in norms for source, _ in node.inputs[1:]}

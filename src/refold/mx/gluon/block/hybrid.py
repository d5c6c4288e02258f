"""A block that can be traced to a symbol, and then runs as one planned step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from refold.errors import Error
from refold.mx import ndarray, symbol
from refold.mx.compat.exceptions import InvalidValue, Unimplemented, raising
from refold.mx.compat.messages import listing
from refold.mx.compat.nested import Form, form_of, leaves, regroup, trimmed
from refold.mx.context import Context
from refold.mx.formats.files import FileName
from refold.mx.gluon.block.base import Block
from refold.mx.gluon.block.running import OpHook, Runner
from refold.mx.gluon.block.traced import Backend, Traces, input_names, partitioned
from refold.mx.gluon.parameter import DeferredInitializationError, Parameter
from refold.mx.gluon.utils import shape_is_known
from refold.mx.graph.inference import Inference
from refold.mx.graph.nodes import Output
from refold.mx.imperative.modes import modes
from refold.mx.ndarray.conversion import as_chosen, as_classic, as_numpy, has_numpy
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.ops.relations import Slot, open_sizes
from refold.mx.symbol.checkpoints import epoch_file, save_checkpoint
from refold.mx.symbol.symbol import Symbol
from refold.mx.util import is_np_array, np_array, np_shape
from refold.plan import Plan
from refold.settings import chosen_options

Graph = tuple[list[Symbol], Symbol]  # the variables for a call's arrays, and the outputs

# They tune MXNet's memory use and its engine.
_IGNORED_FLAGS = (
    "partition_if_dynamic",
    "static_alloc",
    "static_shape",
    "inline_limit",
    "forward_bulk_size",
    "backward_bulk_size",
)


def flatten(nested: Any, what: str) -> tuple[list[Any], Form]:
    """Checks a block's inputs or outputs, and returns them as a flat list and a form. A symbol
    with several outputs gives an item for each."""
    flat: list[Any] = []
    for leaf in leaves(nested):
        if leaf is not None and not isinstance(leaf, NDArray | Symbol):
            raise InvalidValue(
                f"an {what} of a hybridized block is an NDArray, None or a list of those, "
                f"not {type(leaf).__name__}"
            )
        flat.extend(leaf if isinstance(leaf, Symbol) and len(leaf) > 1 else [leaf])
    return flat, form_of(nested, lambda leaf: len(leaf) if isinstance(leaf, Symbol) else 1)


class HybridBlock(Block):
    """A subclass writes `hybrid_forward(F, x, ...)`, where `F` is `mx.nd` or `mx.sym`. Its own
    parameters come as keywords. Or, as in Gluon 2, it writes `forward(x, ...)` on `mx.np` arrays,
    and `infer_shape` if it has parameters whose shapes are open."""

    def __init__(self, prefix: str | None = None, params: Any = None) -> None:
        super().__init__(prefix, params)
        self._active = False
        self._backend: Backend | None = None
        self._options: Mapping[str, Any] = {}
        self._op_hook: OpHook | None = None
        self._cached_graph: Graph | tuple[()] = ()
        self._cached_op: Runner | None = None
        self._traces: Traces | None = None  # of its calls with `mx.np` arrays
        self._in_format: Form = []
        self._out_format: Form = []

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the compiled graph out, so that a copy compiles its own."""
        return vars(self) | {"_cached_op": None, "_traces": None}

    def hybrid_forward(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        raise Unimplemented(f"{type(self).__name__} has no hybrid_forward method")

    def hybridize(
        self,
        active: bool = True,
        backend: str | None = None,
        clear: bool = True,
        *_: Any,
        **flags: Any,
    ) -> None:
        """Makes the block run as one planned step from its next call on. The `refold.options` in
        force at the call override those in force here. Other keywords are the options of
        `backend`."""
        own = {name: x for name, x in flags.items() if name not in _IGNORED_FLAGS}
        self._active, self._options = active, chosen_options()
        self._backend = (backend, own) if backend else None
        self._cached_op = self._traces = None
        if clear:
            self._clear_cached_op()
        if active and (self._forward_hooks or self._forward_pre_hooks):
            warnings.warn(
                f"{self.name!r} has hooks, which will see no arrays if a parent is hybridized too",
                stacklevel=2,
            )
        super().hybridize(active, **{name: flags[name] for name in flags.keys() - own})

    def optimize_for(
        self, x: Any, *args: Any, backend: str | None = None, clear: bool = False, **flags: Any
    ) -> None:
        """Hybridizes the block for inputs like these, with the regions of `Symbol.optimize_for`."""
        if not backend:
            raise InvalidValue("optimize_for needs a backend")
        self.hybridize(True, backend, clear, **flags)
        if has_numpy([x, *args]):
            self(x, *args)
        else:
            self._runner((x, *args))

    def _clear_cached_op(self) -> None:
        self._cached_graph, self._cached_op, self._traces = (), None, None

    def _register_parameter(self, attribute: str, parameter: Parameter) -> None:
        super()._register_parameter(attribute, parameter)
        self._traces = None

    def _take_shared(self, shared: Mapping[str, Parameter], path: str) -> Iterator[Parameter]:
        self._clear_cached_op()
        return super()._take_shared(shared, path)

    def register_child(self, block: Block, name: str | None = None) -> None:
        if not isinstance(block, HybridBlock):
            raise InvalidValue(
                f"a child of a HybridBlock must be one too, but {type(block).__name__} is not; "
                "use HybridSequential for Sequential"
            )
        super().register_child(block, name)
        self._clear_cached_op()

    def cast(self, dtype: Any) -> None:
        self._clear_cached_op()
        super().cast(dtype)

    def register_op_hook(self, callback: Callable[..., Any], monitor_all: bool = False) -> None:
        """While the block is hybridized, `callback(name, operator, array)` gets each operator's
        outputs, and with `monitor_all` its inputs. All of them are then kept."""
        self._op_hook, self._cached_op, self._traces = OpHook(callback, monitor_all), None, None
        super().register_op_hook(callback, monitor_all)

    def last_plan(self) -> Plan:
        """The plan of the block's last hybridized call."""
        runner = self._traces.last.runner if self._traces else self._cached_op
        if runner is None or runner.plan is None:
            raise Error(f"{self.name!r} has no plan: {self._lack_of_a_graph}")
        return runner.plan

    @property
    def _lack_of_a_graph(self) -> str:
        if self._traces and self._traces.obstacle:
            return f"it cannot be traced, since {self._traces.obstacle}"
        return "hybridize it and call it once first"

    # Calling it

    def _on_numpy(self, inputs: tuple[Any, ...]) -> Any:
        if not is_np_array():
            with np_shape(), np_array():
                return self._on_numpy(inputs)
        waiting = [x for x in self._reg_params.values() if x._deferred_init]
        if waiting and type(self).hybrid_forward is HybridBlock.hybrid_forward:
            self._settle(inputs, waiting)
        if not self._active or modes.trace:
            return self.forward(*inputs)
        self._traces = traces = self._traces or Traces(self._op_hook, self._backend)
        return traces(self, inputs, self._options)

    def forward(self, x: Any, *args: Any) -> Any:
        context = self._context_of(inputs := (x, *args))
        if context is None:
            return self._on_symbols(inputs)
        is_numpy = has_numpy(inputs)
        with context:
            if self._active and not (is_numpy or modes.trace):
                return self._call_cached_op(*inputs)
            try:
                own = {key: held.data(context) for key, held in self._reg_params.items()}
            except DeferredInitializationError:
                self._settle(inputs, [*self.params.values(), *self._reg_params.values()])
                own = {key: held.data(context) for key, held in self._reg_params.items()}
            if is_numpy and not self._is_written_for_classic_arrays:
                return self.hybrid_forward(ndarray, *inputs, **own)
            own = {key: held.as_nd_ndarray() for key, held in own.items()}
            if not is_numpy:
                return self.hybrid_forward(ndarray, *inputs, **own)
            return as_numpy(self.hybrid_forward(ndarray, *as_classic(inputs), **own))

    @property
    def _is_written_for_classic_arrays(self) -> bool:
        is_own = type(self).hybrid_forward.__module__.startswith("refold.")
        return is_own and not self._is_container

    def _context_of(self, inputs: Sequence[Any]) -> Context | None:
        """Returns the context of the first input array, or None if the inputs are symbols."""
        given = [x for x in leaves(inputs) if isinstance(x, NDArray | Symbol)]
        if len({isinstance(x, Symbol) for x in given}) != 1:
            found = "both" if given else listing([type(x).__name__ for x in leaves(inputs)])
            raise InvalidValue(f"{self.name!r} takes NDArrays or Symbols, but got {found}")
        return given[0]._context if isinstance(given[0], NDArray) else None

    def _on_symbols(self, inputs: Sequence[Any]) -> Any:
        own = {key: parameter.var() for key, parameter in self._reg_params.items()}
        with self.name_scope():
            return self.hybrid_forward(symbol, *inputs, **own)

    def _call_cached_op(self, *inputs: Any) -> Any:
        runner = self._cached_op or self._runner(inputs)
        flat, form = flatten(inputs, "input")
        if trimmed(form) != trimmed(self._in_format):
            raise InvalidValue(
                f"{self.name!r} was traced with inputs of the form {self._in_format}, not {form}, "
                "where 0 is an array and -1 is None; call hybridize to trace it again"
            )
        arrays = [x for x in flat if x is not None]
        if len(contexts := {x._context for x in arrays}) > 1:
            raise InvalidValue(f"the inputs of {self.name!r} lie on several contexts: {contexts}")
        if waiting := [x for x in runner.parameters.values() if x._deferred_init]:
            self._settle(inputs, waiting)
        return regroup(runner(arrays, self._options), self._out_format)

    def _runner(self, inputs: Sequence[Any]) -> Runner:
        variables, outputs = self._get_graph(*inputs)
        outputs = partitioned(outputs, self._backend)
        names, parameters = [str(x.name) for x in variables], self.collect_params()._by_name()
        used = set(outputs.list_inputs())
        idle = [f"input {number}" for number, name in enumerate(names) if name not in used]
        if idle := idle + [name for name in parameters if name not in used]:
            warnings.warn(f"no output of {self.name!r} depends on {listing(idle)}", stacklevel=5)
        self._cached_op = Runner(outputs._net, names, parameters, self._op_hook)
        return self._cached_op

    # Its graph

    def _get_graph(self, *inputs: Any) -> Graph:
        """Returns the block's graph, which is traced once and kept until `hybridize` is called
        again."""
        if self._cached_graph:
            return self._cached_graph
        flat, in_format = flatten(inputs, "input")
        variables = list(map(symbol.var, input_names(sum(x is not None for x in flat))))
        remaining = iter(variables)
        stand_ins = regroup([None if x is None else next(remaining) for x in flat], in_format)
        outputs, out_format = flatten(self._on_symbols(stand_ins), "output")
        if not outputs or not all(isinstance(y, Symbol) for y in outputs):
            raise InvalidValue(f"hybrid_forward of {self.name!r} must compute its results with F")
        self._in_format, self._out_format = in_format, out_format
        self._cached_graph = variables, symbol.Group(outputs)
        return self._cached_graph

    def _settle(self, inputs: Sequence[Any], waiting: Sequence[Parameter]) -> None:
        """Initializes the parameters whose shapes were waiting for these inputs."""
        try:
            if not all(shape_is_known(x.shape) for x in waiting):
                self.infer_shape(*inputs)
        except (Error, AttributeError, TypeError) as error:
            names = listing([x.name for x in waiting if x._deferred_init])
            raise InvalidValue(f"cannot infer the shape of {names}: {error}") from error
        with raising(InvalidValue):
            for parameter in waiting:
                parameter._finish_deferred_init()

    def _inferred(self, inputs: Sequence[Any], shapes: bool) -> list[tuple[Parameter, Slot]]:
        was_traced = bool(self._cached_graph)
        variables, outputs = self._get_graph(*inputs)
        if not (was_traced or self._active):  # its next call may take another branch
            self._cached_graph = ()
        arrays = (x for x in leaves(inputs) if x is not None)
        given = {x.name: array._type for x, array in zip(variables, arrays, strict=False)}
        parameters, nodes = self.collect_params()._by_name(), outputs._net.variables
        types = {node: given[node.name] for node in nodes if node.name in given}
        held = {x: parameters[x.name] for x in nodes if x.name in parameters and x not in types}
        inference, dtypes = Inference(outputs._net), {n: type.dtype for n, type in types.items()}
        if shapes:
            known = {node: open_sizes(x.shape) for node, x in held.items() if x.shape}
            inference.solve(known | {node: type.shape for node, type in types.items()}, dtypes)
        else:
            inference.solve_dtypes(dtypes, declared=False)
        return [(parameter, inference.slot(Output(node))) for node, parameter in held.items()]

    def infer_shape(self, *args: Any) -> None:
        """Completes the parameters' shapes from those of the inputs."""
        if type(self).hybrid_forward is HybridBlock.hybrid_forward:
            raise Unimplemented(f"give the whole shape, or write {type(self).__name__}.infer_shape")
        for parameter, slot in self._inferred(args, shapes=True):
            if slot.complete:
                parameter.shape = slot.shape

    def infer_type(self, *args: Any) -> None:
        """Casts the parameters to the types that these inputs need."""
        for parameter, slot in self._inferred(args, shapes=False):
            if slot.dtype is not None:
                parameter.cast(slot.dtype.type)

    def export(self, path: FileName | None, epoch: int = 0, remove_amp_cast: bool = True) -> Any:
        """Writes the checkpoint that `SymbolBlock.imports` and `Module.load` read, and returns the
        names of its two files. With no path, it returns the symbol and the arrays instead."""
        if self._traces and self._traces.last.runner:
            outputs, arrays = self._traces.last.exported()
        elif self._cached_graph:
            outputs = (
                Symbol(self._cached_op.net.heads) if self._cached_op else self._cached_graph[1]
            )
            used, parameters = set(outputs.list_inputs()), self.collect_params()._by_name()
            arrays = {name: x._reduce() for name, x in parameters.items() if name in used}
        else:
            raise Error(f"cannot export {self.name!r}: {self._lack_of_a_graph}")
        arguments, states = (
            {name: arrays[name] for name in names if name in arrays}
            for names in (outputs.list_arguments(), outputs.list_auxiliary_states())
        )
        if path is None:
            kinds = ("arg", arguments), ("aux", states)
            return outputs, {
                f"{k}:{n}": as_chosen(x) for k, group in kinds for n, x in group.items()
            }
        save_checkpoint(path, epoch, outputs, arguments, states, remove_amp_cast)
        return f"{path}-symbol.json", epoch_file(path, epoch)

    def _graph_record(self) -> dict[str, Any]:
        if not self._cached_graph:
            return {"hybridized": False}
        variables, outputs = self._cached_graph
        return {
            "hybridized": True,
            "in_format": self._in_format,
            "out_format": self._out_format,
            "inputs": [variable.tojson() for variable in variables],
            "symbol": outputs.tojson(),
        }

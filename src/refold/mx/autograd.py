"""`mx.autograd`: records what is done to arrays, and differentiates it."""

from collections.abc import Mapping, Sequence, Sized
from itertools import count
from typing import Any

from refold.errors import Error
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.graph.nodes import Output, SymbolNode
from refold.mx.imperative.backward import Head, entries_behind, fill_gradients, find_gradients
from refold.mx.imperative.modes import ModeScope, modes
from refold.mx.imperative.tape import Entry, Home, Port, Saved, Seeds, Source, Tracked, wanted_among
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.symbol.symbol import Symbol

__all__ = [
    "Function",
    "NDArray",
    "Symbol",
    "backward",
    "get_symbol",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]


def is_recording() -> bool:
    return bool(modes.trace.recording if modes.trace else modes.recording)


def is_training() -> bool:
    return modes.training


def set_recording(is_recording: bool) -> bool:
    """Turns recording on or off for this thread, and returns the previous setting."""
    before, modes.recording = modes.recording, bool(is_recording)
    modes.usual_memory = None
    return before


def set_training(train_mode: bool) -> bool:
    """Turns training mode on or off for this thread, and returns the previous setting."""
    before, modes.training = modes.training, bool(train_mode)
    return before


def record(train_mode: bool = True) -> ModeScope:
    """A `with` block whose operators go on the tape."""
    return ModeScope(True, train_mode)


def pause(train_mode: bool = False) -> ModeScope:
    """A `with` block whose operators do not go on the tape."""
    return ModeScope(False, train_mode)


def train_mode() -> ModeScope:
    """A `with` block in which dropout drops and BatchNorm uses the batch, recorded or not."""
    return ModeScope(None, True)


def predict_mode() -> ModeScope:
    return ModeScope(None, False)


def _arrays(given: Any, what: str) -> list[NDArray]:
    arrays = list(given) if isinstance(given, list | tuple) else [given]
    if not arrays or not all(isinstance(array, NDArray) for array in arrays):
        raise FailedCheck(f"{what} must be an NDArray, or a list of one or more")
    return arrays


def _one_each(given: Any, arrays: Sized, what: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    if len(items) != len(arrays):
        raise FailedCheck(f"{what} has {len(items)} items for {len(arrays)} arrays")
    return items


def mark_variables(variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
    """Like `attach_grad`, with the caller's arrays for the gradients."""
    arrays = _arrays(variables, "variables")
    homes = _one_each(_arrays(gradients, "gradients"), arrays, "gradients")
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else grad_reqs
    for array, *how in zip(arrays, homes, _one_each(requests, arrays, "grad_reqs"), strict=True):
        array._mark(*how)


def _heads(heads: Any, head_grads: Any) -> list[Head]:
    arrays = _arrays(heads, "heads")
    seeds = [None] * len(arrays) if head_grads is None else head_grads
    return list(map(NDArray._head, arrays, _one_each(seeds, arrays, "head_grads")))


def backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Runs `NDArray.backward` for several arrays at once."""
    fill_gradients(_heads(heads, head_grads), retain_graph, train_mode)


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[NDArray]:
    """Returns the gradients of `variables` as new arrays, leaving each one's `grad` alone. With
    `create_graph` they are on the tape themselves, and can be differentiated in turn."""
    arrays = _arrays(variables, "variables")
    asked = [array._tracked for array in arrays]
    retain = create_graph if retain_graph is None else retain_graph
    found = find_gradients(_heads(heads, head_grads), asked, retain, create_graph, train_mode)
    return [type(x)(*gradient) for x, gradient in zip(arrays, found, strict=True)]


def get_symbol(x: NDArray) -> Symbol:
    """Returns the recorded calls that led to `x`, as a symbol. Every array that none of them made
    is a variable."""
    numbers = count()
    outputs: dict[Source | None, Output] = {}

    def symbolic(source: Source | None) -> Output:
        if source is None or source not in outputs:
            outputs[source] = Output(SymbolNode(None, f"var{next(numbers)}", {}))
        return outputs[source]

    for entry in entries_behind([x._source]):
        made = entry.as_symbol([symbolic(entry.sources.get(i)) for i in range(entry.input_count)])
        if made is None:
            raise Error("get_symbol cannot describe a Function, or a recorded gradient")
        outputs.update((Port(entry, number), output) for number, output in enumerate(made))
    return Symbol([symbolic(x._source)])


class Function:
    """A computation on arrays with a gradient of your own. A subclass writes `forward`, which is
    not recorded, and `backward`. An instance serves one call."""

    saved_tensors: tuple[Any, ...] = ()
    _used = False

    def save_for_backward(self, *args: Any) -> None:
        self.saved_tensors = args

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def backward(self, *output_grads: Any) -> Any:
        """Returns the gradient of each input, given that of each output."""
        raise NotImplementedError

    def __call__(self, *inputs: NDArray) -> Any:
        name = type(self).__name__
        if self._used:
            raise FailedCheck(f"this {name} has been called already; make one for each call")
        self._used = True
        with ModeScope(recording=False):
            returned = self.forward(*inputs)
        if not modes.recording:
            return returned
        given = [x._tracked for x in _arrays(inputs, f"the inputs of a recorded {name}")]
        if not wanted_among(given):
            return returned
        # New arrays on the same memory, since `forward` may return an input or keep an output.
        arrays = _arrays(returned, f"the result of {name}.forward")
        results, kind = [y.detach()._tracked for y in arrays], type(arrays[0])
        outputs = [kind(*y) for y in _FunctionEntry(self, given, results, kind).tracking(results)]
        return outputs[0] if isinstance(returned, NDArray) else type(returned)(outputs)


class _FunctionEntry(Entry):
    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tracked],
        outputs: Sequence[Tracked],
        kind: type[NDArray],
    ) -> None:
        super().__init__(inputs, outputs)
        self._kind = kind
        self._function: Function | None = function
        self._input_types = [x.type for x in inputs]
        given = enumerate(function.saved_tensors)
        self.saved = {at: Saved(x._tracked) for at, x in given if isinstance(x, NDArray)}

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        function = self._function
        assert function is not None
        what = f"the result of {type(function).__name__}.backward"
        if self.saved:
            function.saved_tensors = tuple(
                type(x)(*self.saved[at].read()) if at in self.saved else x
                for at, x in enumerate(function.saved_tensors)
            )
        filled = self.zero_filled(seeds, range(len(seeds)))
        # Copies, since the user's code may write to them and other entries share them.
        returned = function.backward(*[self._kind(*x).copyto(self.context) for x in filled if x])
        types = self._input_types
        gradients, found = _one_each(_arrays(returned, what), types, what), {}
        for at in self.sources:
            require_like(types[at], gradients[at].shape, f"gradient {at} in {what}")
            found[at] = gradients[at].astype(types[at].dtype, copy=False)._tracked
        return found

    def release(self) -> None:
        super().release()
        self._function = None

"""`npx.foreach`, `while_loop` and `cond`. They run in Python. While a block is traced, each calls
its functions once, and makes a node of them as `sym.contrib` does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.compat.looping import listed, most_steps, one_step
from refold.mx.compat.nested import form_of, leaves, regroup
from refold.mx.imperative.modes import modes
from refold.mx.imperative.tracing import Placeholder, Untraceable
from refold.mx.name import Prefix
from refold.mx.ndarray import control_flow as on_arrays
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.numpy.multiarray import ndarray
from refold.mx.symbol import control_flow as on_symbols
from refold.mx.symbol.symbol import Symbol


def foreach(body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "") -> Any:
    """Calls `body(step, states)` along the first axis of `data`. It gives its outputs and the next
    states. The results are the outputs stacked, and the last states."""
    if modes.trace:
        with suppress(Error):  # what no node can describe is unrolled, and a fault shows there
            return _foreach_node(body, data, init_states)
    return on_arrays.foreach(body, data, init_states)


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., Any],
    loop_vars: Any,
    max_iterations: Any = None,
    name: str = "",
) -> Any:
    """Calls `func(*loop_vars)` while `cond(*loop_vars)` is not zero. It gives its outputs and the
    next variables. The results are the outputs stacked, with zeros up to `max_iterations` rows, and
    the last variables."""
    if not modes.trace:
        return on_arrays.while_loop(cond, func, loop_vars, max_iterations)
    most, types = most_steps(max_iterations, loop_vars), _types(loop_vars)
    test, step = _OnSymbols(cond, types), _OnSymbols(lambda *x: one_step(func, *x), types)
    with _own_names():
        made = on_symbols.while_loop(test, step, _symbols(loop_vars), most)
    return tuple(_arrays(made, step.types_of_loop(most, types)))


def cond(
    pred: Callable[..., Any],
    then_func: Callable[..., Any],
    else_func: Callable[..., Any],
    inputs: Any,
    name: str = "cond",
) -> Any:
    """Calls `then_func(*inputs)` if `pred(*inputs)` is not zero, and otherwise `else_func`."""
    holds = pred(*(given := listed(inputs)))
    if not (isinstance(holds, NDArray) and isinstance(holds._array, Placeholder)):
        return then_func(*given) if holds else else_func(*given)
    first, second = _OnSymbols(lambda: then_func(*given)), _OnSymbols(lambda: else_func(*given))
    with _own_names():
        made = on_symbols.cond(_symbols(holds), first, second)
    if _types(first.results) != _types(second.results):
        raise Untraceable("the branches of its cond give different shapes or types")
    return _arrays(made, _types(first.results))


def _foreach_node(body: Callable[[Any, Any], Any], data: Any, states: Any) -> Any:
    sequences, carried = _types(data), _types(states)
    lengths = {x.shape[0] if x.shape else 0 for x in sequences}
    if len(lengths) != 1 or 0 in lengths:
        raise Untraceable("its foreach needs sequences of one length above 0")

    def on_rows(rows: Any, states: Any) -> Any:
        pairs = zip(leaves(rows), sequences, strict=True)
        rows = [row if x.shape[1:] else row.reshape(()) for row, x in pairs]
        return body(regroup(rows, form_of(data)), states)

    # The operator gives a vector's elements the shape (1,).
    rows = [TensorType(x.shape[1:] or (1,), x.dtype) for x in sequences]
    step = _OnSymbols(on_rows, [*rows, *carried])
    with _own_names():
        made = on_symbols.foreach(step, _symbols(data), _symbols(states))
    return tuple(_arrays(made, step.types_of_loop(min(lengths), carried)))


class _OnSymbols:
    """A function of arrays that have these types, as one of symbols. `results` holds the arrays
    that it gave."""

    def __init__(self, function: Callable[..., Any], types: Sequence[TensorType] = ()) -> None:
        self._function, self._types = function, types
        self.results: Any = None

    def __call__(self, *symbols: Any) -> Any:
        self.results = self._function(*_arrays(symbols, self._types))
        return _symbols(self.results)

    def types_of_loop(self, steps: int, carried: list[TensorType]) -> list[TensorType]:
        """Returns the types of the stacked outputs and the last states, if it was a loop's body."""
        outputs, states = map(_types, self.results)
        if states != carried:
            raise Untraceable("the states of its loop change their shapes or types")
        return [*[TensorType((steps, *y.shape), y.dtype) for y in outputs], *states]


def _own_names() -> Prefix:
    """Names that depend only on the trace let equal traces share their plans."""
    return Prefix(f"flow{next(modes.trace.numbers)}_")


def _only_arrays(nested: Any) -> list[NDArray]:
    if not all(isinstance(x, NDArray) for x in leaves(nested)):
        raise Untraceable("its loop or branch takes or gives something that is not an array")
    return list(leaves(nested))


def _types(nested: Any) -> list[TensorType]:
    return [x._type for x in _only_arrays(nested)]


def _symbols(nested: Any) -> Any:
    outputs = [modes.trace.symbol_of(x._tracked) for x in _only_arrays(nested)]
    return regroup([Symbol([y]) for y in outputs], form_of(nested))


def _arrays(symbols: Any, types: Sequence[TensorType]) -> Any:
    outputs = [x._only_output() for x in leaves(symbols)]
    made = modes.trace.placeholders(outputs, types) if outputs else []
    return regroup([ndarray(*x) for x in made], form_of(symbols))

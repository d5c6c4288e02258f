"""A named array, whose shape may stay open until the network's first call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from refold.errors import Error
from refold.ir.types import Shape, TensorType
from refold.mx import initializer
from refold.mx.compat.dtypes import CODED, as_dtype, as_shape
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import require_one_of
from refold.mx.compat.private import ParameterInternals
from refold.mx.compat.refusals import refuse
from refold.mx.context import Context, cpu, usable
from refold.mx.gluon.utils import shape_is_known
from refold.mx.imperative.modes import ModeScope, modes
from refold.mx.imperative.tracing import tracing
from refold.mx.ndarray.conversion import as_chosen, as_classic, as_numpy, takes_device
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray, require_dense
from refold.mx.symbol.creation import var
from refold.mx.symbol.symbol import Symbol
from refold.mx.util import is_np_array, is_np_shape

_REQUESTS = ("write", "add", "null")
_STORAGE = ("default", "row_sparse", "csr")

StandIn = Callable[["Parameter", NDArray], NDArray]
_stand_in: ContextVar[StandIn] = ContextVar("stand_in")


@contextmanager
def stand_ins(make: StandIn) -> Iterator[None]:
    """While a block is traced, each parameter's `data` is what `make` gave for its array."""
    made: dict[Parameter, NDArray] = {}

    def once(parameter: Parameter, array: NDArray) -> NDArray:
        if parameter not in made:
            made[parameter] = make(parameter, array)
        return made[parameter]

    token = _stand_in.set(once)
    try:
        yield
    finally:
        _stand_in.reset(token)


class DeferredInitializationError(Error):
    """A parameter has no value yet, since its shape waits for the first forward pass."""


class _Deferred(NamedTuple):
    init: Any
    contexts: list[Context]
    default_init: Any


def _contexts(given: Any) -> list[Context]:
    listed = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise InvalidValue("ctx must be a Context, or a list of one or more")
    return list(dict.fromkeys(map(usable, listed)))


def _place(context: Context) -> tuple[int | None, int]:
    """Returns the device of a context. Pinned and shared memory count as the CPU's."""
    return context._gpu, context.device_id


def _merged(first: Shape, second: Shape) -> Shape | None:
    """Returns the sizes that either shape knows, or None if the two disagree."""
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(a != b and min(a, b) > 0 for a, b in pairs):
        return None
    return tuple(map(max, pairs))


def fill(values: NDArray, name: str, own: Any, default: Any) -> None:
    """Initializes a parameter's values. An `Initializer` fills them as a weight, whatever the name
    ends in. `Mixed` and `Load` go by the name."""
    default = default if callable(default) else initializer.create(default)
    chosen = default if own is None else own
    if isinstance(chosen, str | initializer.Initializer):
        attrs: Any = {"__init__": chosen}
        # A model's initializer may have a `__call__` of its own, and sees every parameter.
        outer = (
            default if isinstance(default, initializer.Initializer) else initializer.Initializer()
        )
        outer(initializer.InitDesc(name, attrs), values)
    else:
        chosen(initializer.InitDesc(name, None, default), values)


class Parameter(ParameterInternals):
    """A weight or a state, with a value and a gradient on each of its contexts. A size of 0 or -1
    in `shape` is unknown. One that has no name, as in Gluon 2, gives `mx.np` arrays."""

    def __init__(
        self,
        name: str | None = None,
        grad_req: str = "write",
        shape: Any = None,
        dtype: Any = np.float32,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: Any = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
        stype: str = "default",
        grad_stype: str = "default",
    ) -> None:
        for kind in (stype, grad_stype):
            require_one_of(kind, _STORAGE, "a storage type", FailedCheck)
        require_dense(stype)
        if grad_stype != "row_sparse":
            require_dense(grad_stype)
        self.name = "weight" if name is None else name
        self._is_numpy = name is None or is_np_array()
        self.lr_mult, self.wd_mult, self.init = lr_mult, wd_mult, init
        self._shape: Shape | None = None
        if shape is not None:
            self.shape = shape
        self._dtype, self._stype, self._grad_stype = dtype, "default", grad_stype
        self._allow_deferred_init, self._differentiable = allow_deferred_init, differentiable
        self._data: list[NDArray] | None = None
        self._grad: list[NDArray] | None = None
        self._deferred_init: _Deferred | None = None
        self._var: Symbol | None = None
        self._writes = 0  # of new values by hand, which other workers have not seen
        self._grad_req = "null"
        self.grad_req = grad_req

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.name} (shape={self.shape}, dtype={self.dtype})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a copy and attaches its gradients again, since copied arrays are not on the
        tape."""
        vars(self).update(state)
        self._attach(self._grad)

    # What it is

    @property
    def grad_req(self) -> str:
        return self._grad_req

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        require_one_of(request, _REQUESTS, "grad_req", FailedCheck)
        request = request if self._differentiable else "null"
        if request != self._grad_req:
            self._grad_req = request
            self._attach()

    @property
    def dtype(self) -> Any:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self.cast(dtype)

    @property
    def shape(self) -> Any:
        if self._shape is None or not is_np_shape():
            return self._shape
        return tuple(size or -1 for size in self._shape)

    @shape.setter
    def shape(self, shape: Any) -> None:
        """Fills in the unknown sizes. The known ones cannot change."""
        given = tuple(max(size, 0) for size in as_shape(shape, f"the shape of {self.name!r}"))
        if (merged := _merged(self._shape, given) if self._shape else given) is None:
            raise FailedCheck(f"parameter {self.name!r} has shape {self.shape}, not {given}")
        self._shape = merged

    def cast(self, dtype: Any) -> None:
        """Converts the values and the gradients to `dtype`."""
        target = as_dtype(dtype)
        self._dtype = dtype
        if self._var is not None:
            self._var._set_attr(__dtype__=str(CODED.index(target)))
        if self._data is not None and self._data[0]._type.dtype != target:
            self._data = [x.detach().astype(target) for x in self._data]
            self._attach(None if self._grad is None else [x.astype(target) for x in self._grad])

    def var(self) -> Symbol:
        """Returns the variable that stands for the parameter in every graph."""
        if self._var is None:
            notes = self.shape, self.lr_mult, self.wd_mult, self.dtype, self._described_init
            self._var = var(self.name, None, *notes)
        return self._var

    @property
    def _described_init(self) -> Any:
        return self.init if isinstance(self.init, str) or hasattr(self.init, "_kwargs") else None

    # Getting a value

    @takes_device
    def initialize(
        self,
        init: Any = None,
        ctx: Any = None,
        default_init: Any = None,
        force_reinit: bool = False,
    ) -> None:
        """Fills the parameter with `init`, or else its own initializer, or else `default_init`. If
        its shape is not known, that happens in the first forward pass."""
        if self._data is not None and not force_reinit:
            warnings.warn(
                f"parameter {self.name!r} keeps the value that it has; "
                "pass force_reinit=True for a new one",
                stacklevel=2,
            )
            return
        if not (is_known := shape_is_known(self.shape)) and not self._allow_deferred_init:
            raise InvalidValue(
                f"cannot initialize parameter {self.name!r}, since its shape {self.shape} is not "
                "known; give the shape, or allow_deferred_init=True"
            )
        default = initializer.Uniform() if default_init is None else default_init
        self._deferred_init = _Deferred(
            self.init if init is None else init, _contexts(ctx), default
        )
        self._data = self._grad = None
        if is_known:
            self._finish_deferred_init()

    def _finish_deferred_init(self) -> None:
        if not self._deferred_init:
            return
        if not shape_is_known(self.shape):
            raise FailedCheck(
                f"cannot initialize parameter {self.name!r}, since its shape {self.shape} is still "
                "not known; give its layer in_units or in_channels"
            )
        own, contexts, default = self._deferred_init
        values = NDArray._zeros(TensorType(self.shape, as_dtype(self.dtype)), cpu())
        with tracing(None), ModeScope(recording=False, training=False):
            fill(self._given_out(values), self.name, own, default)
            self._hold([values.as_in_context(context) for context in contexts])

    def _init_impl(self, data: NDArray, ctx_list: Sequence[Context]) -> None:
        self._hold([array(data.detach(), context, self.dtype) for context in ctx_list])

    def _hold(self, values: list[NDArray]) -> None:
        self._data, self._deferred_init = as_classic(values), None
        self._writes += 1
        self._attach()

    def _attach(self, gradients: list[NDArray] | None = None) -> None:
        """Makes the parameter's values leaves of the tape, unless they need no gradient."""
        if self._data is None:
            return
        if self.grad_req == "null":
            self._data, self._grad = [x.detach() for x in self._data], None
            return
        self._grad = gradients or [NDArray._zeros(x._type, x.context) for x in self._data]
        for values, gradient in zip(self._data, self._grad, strict=True):
            if self._grad_stype == "row_sparse":
                gradient._make_row_sparse()
            values._mark(gradient, self.grad_req)

    def _require_loadable(self, data: NDArray, ctx: Any, cast_dtype: bool) -> None:
        if self._shape and _merged(self._shape, data.shape) is None:
            raise FailedCheck(
                f"parameter {self.name!r} has shape {self.shape}, but the saved one {data.shape}"
            )
        if self.dtype is not None and as_dtype(self.dtype) != data._type.dtype and not cast_dtype:
            raise FailedCheck(
                f"parameter {self.name!r} is {as_dtype(self.dtype)}, but the saved one is "
                f"{as_dtype(data.dtype)}; pass cast_dtype=True to convert"
            )
        is_placed = self._data is not None or self._deferred_init
        if ctx is not None and is_placed and set(_contexts(ctx)) != set(self.list_ctx()):
            raise FailedCheck(
                f"cannot load parameter {self.name!r} on {ctx}, since it was initialized on "
                f"{self.list_ctx()}; move it with reset_ctx"
            )

    def _load_init(
        self, data: NDArray, ctx: Any, cast_dtype: bool = False, dtype_source: str = "current"
    ) -> None:
        """Like `set_data`, but the parameter need not have been initialized."""
        require_one_of(dtype_source, ("current", "saved"), "dtype_source", FailedCheck)
        self._require_loadable(data, ctx, cast_dtype)
        if self.dtype is None or (
            dtype_source == "saved" and as_dtype(self.dtype) != data._type.dtype
        ):
            self.cast(data.dtype)
        if self._data is None and not self._deferred_init:
            self.shape = data.shape
            self._init_impl(data, _contexts(cpu() if ctx is None else ctx))
        else:
            self.set_data(data)

    def set_data(self, data: Any) -> None:
        """Copies the values to each of the parameter's contexts."""
        if self._data is None and not self._deferred_init:
            raise FailedCheck(self._uninitialized)
        given = data.detach() if isinstance(data, NDArray) else array(data, dtype=self.dtype)
        self.shape = given.shape
        if self._data is None:
            self._init_impl(given, self.list_ctx())
            return
        self._writes += 1
        for values in self._data:
            values._write(..., given._array)

    @takes_device
    def reset_ctx(self, ctx: Any) -> None:
        """Moves the parameter to a context, or to several."""
        if self._data is not None:
            self._init_impl(self._reduce(), _contexts(ctx))
        elif self._deferred_init:
            self._deferred_init = self._deferred_init._replace(contexts=_contexts(ctx))
        else:
            raise InvalidValue(self._uninitialized)

    reset_device = reset_ctx

    # Reading it

    @property
    def _uninitialized(self) -> str:
        return (
            f"parameter {self.name!r} has not been initialized; call initialize or "
            "load_parameters on its block, which must be a child of the network"
        )

    def _given_out(self, arrays: Any) -> Any:
        return as_numpy(arrays) if self._is_numpy else as_chosen(arrays)

    @property
    def _arrays(self) -> list[NDArray]:
        """The values on each context, always as `mx.nd` arrays."""
        if self._data is not None:
            return self._data
        if not self._deferred_init:
            raise Error(self._uninitialized)
        raise DeferredInitializationError(
            f"parameter {self.name!r} has no value until the first forward pass gives its shape; "
            "run one, or give its layer in_units or in_channels"
        )

    @property
    def _gradients(self) -> list[NDArray]:
        if self._arrays and self._grad is None:
            raise Error(f"parameter {self.name!r} has no gradient, since its grad_req is 'null'")
        return self._grad or []

    def list_data(self) -> Any:
        return self._given_out([self._visible(x) for x in self._arrays])

    def list_grad(self) -> Any:
        return self._given_out(self._gradients)

    def list_ctx(self) -> list[Context]:
        if self._deferred_init:
            return self._deferred_init.contexts
        return [x.context for x in self._arrays]

    list_device = list_ctx

    def data(self, ctx: Context | None = None, device: Context | None = None) -> Any:
        """Returns the parameter's own array, not a copy. If it is on several contexts, the default
        is the current one."""
        return self._given_out(self._visible(self._on(self._arrays, ctx or device)))

    def grad(self, ctx: Context | None = None, device: Context | None = None) -> Any:
        return self._given_out(self._on(self._gradients, ctx or device))

    def _visible(self, array: NDArray) -> NDArray:
        return _stand_in.get()(self, array) if modes.trace else array

    def _on(self, arrays: list[NDArray], ctx: Context | None) -> NDArray:
        if ctx is arrays[0]._context or (ctx is None and len(arrays) == 1):
            return arrays[0]
        wanted = usable(ctx)
        for values in arrays:
            if _place(values._context) == _place(wanted):
                return values
        raise Error(f"parameter {self.name!r} is on {self.list_ctx()}, not on {wanted}")

    def _reduce(self) -> NDArray:
        """Returns the mean over the contexts, since states such as BatchNorm's differ between
        them."""
        first, *others = (x.detach().as_in_context(cpu()) for x in self._arrays)
        if all(np.array_equal(first._values, x._values) for x in others):
            return first
        mean: NDArray = NDArray._call("add_n", first, *others) / (len(others) + 1)
        return mean

    def zero_grad(self) -> None:
        for gradient in self._grad or ():
            gradient._write(..., 0)

    def row_sparse_data(self, row_id: Any) -> NoReturn:
        refuse("row_sparse_data", "sparse storage")

    list_row_sparse_data = row_sparse_data


class Constant(Parameter):
    """A parameter that starts as `value` and never learns. Gluon 2 gives it no name."""

    def __init__(self, name: Any = None, value: Any = None) -> None:
        if value is None:
            name, value = None, name
        self.value = value if isinstance(value, NDArray) else as_chosen(array(value))
        init = initializer.Constant(self.value)
        shape, dtype = self.value.shape, self.value.dtype
        super().__init__(name, "null", shape, dtype, init=init, differentiable=False)
        self.name = name or "const"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad_req" and value != "null":
            warnings.warn(f"constant {self.name!r} ignores grad_req={value!r}", stacklevel=2)
        super().__setattr__(name, value)

    @property
    def _described_init(self) -> None:
        """Keeps the value out of the graph's file, since it belongs in the parameter file."""

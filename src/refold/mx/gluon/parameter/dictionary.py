"""The parameters of a block, which other blocks may share."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx import initializer
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.exceptions import FailedCheck, InvalidValue, UnknownKey
from refold.mx.compat.messages import listing
from refold.mx.context import Context
from refold.mx.formats.files import FileName
from refold.mx.gluon.parameter.base import Constant, Parameter
from refold.mx.gluon.parameter.loading import Loading
from refold.mx.ndarray.conversion import takes_device
from refold.mx.ndarray.creation import save
from refold.mx.symbol.checkpoints import read_params, untagged


class ParameterDict:
    """Parameters by their full names. `get` looks in `shared` before it makes one."""

    def __init__(self, prefix: str = "", shared: Any = None) -> None:
        self._prefix, self._shared = prefix, shared
        self._params: dict[str, Parameter] = {}
        self._owner: Any = None  # the block that it was collected from

    def __repr__(self) -> str:
        lines = "\n".join(f"  {parameter}" for parameter in self.values())
        return f"{self._prefix} (\n{lines}\n)".lstrip(" ")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}

    def __getitem__(self, name: str) -> Parameter:
        """Takes a full name or, as in Gluon 2, one without the prefix."""
        found = self._params.get(name) or self._params.get(self._prefix + name)
        if found is None:
            raise UnknownKey(f"there is no parameter {name!r}; there are {listing(self._params)}")
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __contains__(self, name: object) -> bool:
        return name in self._params

    def __len__(self) -> int:
        return len(self._params)

    def __bool__(self) -> bool:
        """Is true even when empty, since scripts write `if params:` to test for None."""
        return True

    def keys(self) -> KeysView[str]:
        return self._params.keys()

    def values(self) -> ValuesView[Parameter]:
        return self._params.values()

    def items(self) -> ItemsView[str, Parameter]:
        return self._params.items()

    def _by_name(self) -> ParameterDict:
        return self

    def _by_path(self) -> dict[str, Parameter]:
        if self._owner is None:
            return {name.removeprefix(self._prefix): x for name, x in self.items()}
        held = set(self.values())
        return {p: x for p, x in self._owner._collect_params_with_prefix().items() if x in held}

    @property
    def prefix(self) -> str:
        return self._prefix

    def _find(self, name: str) -> Parameter | None:
        if name not in self._params and self._shared is not None and name in self._shared:
            self._params[name] = self._shared[name]
        return self._params.get(name)

    def get(self, name: str, **kwargs: Any) -> Parameter:
        """Returns the parameter `prefix + name`, made with these settings or found to agree with
        them."""
        name = self._prefix + name
        if (found := self._find(name)) is None:
            found = self._params[name] = Parameter(name, **kwargs)
            return found
        for key, asked in kwargs.items():
            held = getattr(found, key, getattr(found, f"_{key}", None))
            if asked is None or asked is held or key in ("allow_deferred_init", "grad_stype"):
                continue
            if held is None or key == "shape":
                setattr(found, key, asked)
            elif _comparable(key, held) != _comparable(key, asked):
                raise FailedCheck(f"the shared parameter {name!r} has {key} {held}, not {asked}")
        return found

    def get_constant(self, name: str, value: Any = None) -> Parameter:
        name = self._prefix + name
        if (found := self._find(name)) is None:
            if value is None:
                raise UnknownKey(f"there is no constant {name!r}; give a value to make one")
            found = self._params[name] = Constant(name, value)
        elif value is not None and not (
            isinstance(found, Constant)
            and np.array_equal(found.value, np.asarray(value, found.value.dtype))
        ):
            raise FailedCheck(f"{name!r} exists already, and is not a constant of that value")
        return found

    def update(self, other: ParameterDict | Mapping[str, Parameter]) -> None:
        for name, parameter in other.items():
            if self._params.get(name, parameter) is not parameter:
                raise FailedCheck(
                    f"two parameters are named {name!r}; give their blocks different prefixes"
                )
        self._params.update(other.items())

    @takes_device
    def initialize(
        self, init: Any = None, ctx: Any = None, verbose: bool = False, force_reinit: bool = False
    ) -> None:
        """Initializes every parameter. `init` is for those that have no initializer of their own,
        and defaults to `Uniform`."""
        if verbose:
            init = initializer.create("uniform" if init is None else init).set_verbosity(True)
        for parameter in dict.fromkeys(self.values()):  # a shared one has several paths
            parameter.initialize(None, ctx, init, force_reinit)

    def zero_grad(self) -> None:
        for parameter in self.values():
            parameter.zero_grad()

    @takes_device
    def reset_ctx(self, ctx: Any) -> None:
        for parameter in self.values():
            parameter.reset_ctx(ctx)

    def list_ctx(self) -> list[Context]:
        return list(dict.fromkeys(x for parameter in self.values() for x in parameter.list_ctx()))

    def setattr(self, name: str, value: Any) -> None:
        """Sets an attribute, such as `grad_req` or `lr_mult`, of every parameter."""
        for parameter in self.values():
            setattr(parameter, name, value)

    def save(self, filename: FileName, strip_prefix: str = "") -> None:
        self._require_prefix(strip_prefix, InvalidValue)
        save(filename, {p.name.removeprefix(strip_prefix): p._reduce() for p in self.values()})

    def _require_prefix(self, prefix: str, kind: type[Error]) -> None:
        if strays := [name for name in self if not name.startswith(prefix)]:
            raise kind(
                f"the name of {listing(strays)} does not begin with {prefix!r}; make a block's "
                "children inside its name_scope, or use save_parameters and load_parameters"
            )

    def load(
        self,
        filename: FileName,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        arguments, states = read_params(filename)
        how = ctx, allow_missing, ignore_extra, restore_prefix, filename, cast_dtype, dtype_source
        self.load_dict(arguments | states, *how)

    def load_dict(
        self,
        param_dict: Any,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        filename: FileName | None = None,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        self._require_prefix(restore_prefix, FailedCheck)
        arrays = {restore_prefix + untagged(name): x for name, x in dict(param_dict).items()}
        how = Loading(ctx, allow_missing, ignore_extra, cast_dtype, dtype_source)
        how.fill(self._params, arrays, filename or "the dict")


class ParametersByPath(ParameterDict):
    """Parameters by their paths of attributes, such as "features.0.weight", as Gluon 2 collects
    them. MXNet 1.x has `mx.np` too, and its scripts still find each by its full name."""

    def __init__(self, prefix: str, found: Mapping[str, Parameter]) -> None:
        super().__init__(prefix)
        self._params = dict(found)

    def _by_name(self) -> ParameterDict:
        named = ParameterDict(self._prefix)
        for parameter in self.values():
            named.update({parameter.name: parameter})
        return named

    def _by_path(self) -> dict[str, Parameter]:
        return self._params

    def _find(self, name: str) -> Parameter | None:
        return self._params.get(name) or next((x for x in self.values() if x.name == name), None)

    def __getitem__(self, name: str) -> Parameter:
        return self._find(name) or super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def __setitem__(self, name: str, parameter: Parameter) -> None:
        self._params[name] = parameter

    def __delitem__(self, name: str) -> None:
        del self._params[name]

    def copy(self) -> ParametersByPath:
        return ParametersByPath(self._prefix, self._params)

    def pop(self, name: str, *default: Any) -> Any:
        return self._params.pop(name, *default)

    def get(self, name: str, default: Any = None, **kwargs: Any) -> Any:
        return super().get(name, **kwargs) if kwargs else self._find(name) or default

    def update(self, other: ParameterDict | Mapping[str, Parameter]) -> None:
        """Adds parameters. Two networks may have the same paths, and none is lost."""
        for path, parameter in other.items():
            while self._params.setdefault(path, parameter) is not parameter:
                path += "_"

    def save(self, filename: FileName, strip_prefix: str = "") -> None:
        self._by_name().save(filename, strip_prefix)

    def load_dict(self, *args: Any, **kwargs: Any) -> None:
        self._by_name().load_dict(*args, **kwargs)


def _comparable(key: str, setting: Any) -> Any:
    if key == "dtype":
        return as_dtype(setting)
    if key == "init" and isinstance(setting, str | initializer.Initializer):
        made = initializer.create(setting)
        return made.dumps() if hasattr(made, "_kwargs") else made
    return setting

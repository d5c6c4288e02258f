"""A block: a function of arrays that owns parameters and other blocks."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, Self

from refold.errors import Error
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue, Unimplemented
from refold.mx.compat.messages import listing
from refold.mx.formats.files import FileName, reading, together, writing
from refold.mx.gluon.block import summary
from refold.mx.gluon.block.naming import NameScope, name_block
from refold.mx.gluon.parameter import Parameter, ParameterDict
from refold.mx.gluon.parameter.dictionary import ParametersByPath
from refold.mx.gluon.parameter.loading import Loading
from refold.mx.gluon.utils import HookHandle, _indent
from refold.mx.ndarray.conversion import as_classic, as_numpy, has_numpy, takes_device
from refold.mx.ndarray.creation import array, save
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.checkpoints import read_params, untagged
from refold.mx.util import is_np_array


class Block:
    """A subclass writes `forward`. Blocks and parameters that it assigns to attributes become its
    own. With `params`, it shares those of another block.

    A block that is made under `set_np`, or given a parameter without a name, follows Gluon 2 where
    that differs."""

    _is_container = False  # it only passes values among its children

    def __init__(self, prefix: str | None = None, params: Any = None) -> None:
        self._prefix, self._params = name_block(prefix, params, self._alias())
        self._is_numpy = is_np_array()
        self._name = self._prefix.removesuffix("_")
        self._child_counts: Counter[str] | None = None if prefix == "" else Counter()
        self._children: dict[str, Any] = OrderedDict()
        self._reg_params: dict[str, Parameter] = {}
        self._forward_hooks: dict[int, Callable[..., Any]] = OrderedDict()
        self._forward_pre_hooks: dict[int, Callable[..., Any]] = OrderedDict()

    def _alias(self) -> str:
        """Returns the word that an automatic prefix begins with."""
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        lines = (f"  ({key}): {_indent(repr(x), 2)}" for key, x in self._children.items())
        return "{}(\n{}\n)".format(type(self).__name__, "\n".join(lines))

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if isinstance(held, Block | Parameter) and not isinstance(value, type(held)):
            raise InvalidType(
                f"attribute {name!r} is a {type(held).__name__}, "
                f"and cannot become a {type(value).__name__}"
            )
        if isinstance(value, Block | Parameter) and "_children" not in vars(self):
            raise Error(f"{type(self).__name__} must call super().__init__ before it sets {name!r}")
        if isinstance(value, Block):
            self.register_child(value, name)
        elif isinstance(value, Parameter):
            self._is_numpy |= value._is_numpy
            if name in self._reg_params and not self._is_numpy:
                raise FailedCheck(
                    f"attribute {name!r} is a parameter already; to share one, pass params= when "
                    "the block is made, or call share_parameters"
                )
            self._register_parameter(name, value)
        super().__setattr__(name, value)

    def _register_parameter(self, attribute: str, parameter: Parameter) -> None:
        own, old = self._params._params, self._reg_params.get(attribute)
        self._reg_params[attribute] = parameter
        if old is not None and old not in self._reg_params.values():
            for name in [name for name, held in own.items() if held is old]:
                del own[name]
        if parameter not in own.values() and (self._is_numpy or old is not None):
            own[self._params.prefix + attribute if self._is_numpy else parameter.name] = parameter

    # Its parts

    @property
    def prefix(self) -> str:
        return self._prefix

    @property
    def name(self) -> str:
        return self._name

    @property
    def params(self) -> ParameterDict:
        """The block's own parameters, without its children's."""
        return self._params

    def name_scope(self) -> NameScope:
        return NameScope(self.prefix, self.params, self._child_counts)

    def register_child(self, block: Block, name: str | None = None) -> None:
        if not isinstance(block, Block):
            raise InvalidType(f"a child must be a Block, not {type(block).__name__}")
        self._children[str(len(self._children)) if name is None else name] = block

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Calls `fn` on each descendant, and then on this block."""
        for child in self._children.values():
            child.apply(fn)
        fn(self)
        return self

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """Returns the parameters of this block and its descendants. `select` is a pattern that
        their names must begin with."""
        self._warn_of_strays()
        if self._is_named_by_path():
            return self._collect_by_path(select or "")
        found = ParameterDict(self._params.prefix)
        found.update({name: x for name, x in self.params.items() if re.match(select or "", name)})
        for child in self._children.values():
            own = child.collect_params(select=select)
            if isinstance(own, ParametersByPath):
                own = {
                    name: x for name, x in own._by_name().items() if re.match(select or "", name)
                }
            found.update(own)
        found._owner = self
        return found

    def _descendants(self) -> Iterator[Block]:
        """Yields this block, and all below it."""
        yield self
        for child in self._children.values():
            yield from child._descendants()

    def _is_named_by_path(self) -> bool:
        """Returns whether the network is Gluon 2's, which lacks `hybrid_forward` and `params=`."""
        blocks = list(self._descendants())
        if not any(block._is_numpy for block in blocks):
            return False
        if any(block._params._shared is not None for block in blocks):
            return False
        written = (getattr(block, "hybrid_forward", Block) for block in blocks)
        return all(method.__module__.startswith("refold.") for method in written)

    def _collect_by_path(self, select: str) -> ParameterDict:
        found = self._collect_params_with_prefix()
        reached = set(found.values())
        for block in self._descendants():
            found |= {name: x for name, x in block.params.items() if x not in reached}
        chosen = {path: x for path, x in found.items() if re.match(select, path)}
        chosen = chosen or {path: x for path, x in found.items() if re.match(select, x.name)}
        return ParametersByPath(self._params.prefix, chosen)

    def share_parameters(self, shared: Mapping[str, Parameter] | ParameterDict | None) -> Self:
        """Replaces the block's parameters with those at the same paths in `shared`, which is
        another block's `collect_params()` or `params`."""
        if shared is None:
            return self
        if not isinstance(shared, Mapping | ParameterDict):
            raise InvalidValue(f"share_parameters takes a dict, not {type(shared).__name__}")
        given = shared._by_path() if isinstance(shared, ParameterDict) else dict(shared)
        used = set(self._take_shared(given, ""))
        if strays := [path for path, x in given.items() if x not in used]:
            warnings.warn(f"{type(self).__name__} has no parameter {listing(strays)}", stacklevel=2)
        return self

    def _take_shared(self, shared: Mapping[str, Parameter], path: str) -> Iterator[Parameter]:
        for attribute in list(self._reg_params):
            if (parameter := shared.get(path + attribute)) is not None:
                self._register_parameter(attribute, parameter)
                vars(self)[attribute] = parameter
                yield parameter
        for key, child in self._children.items():
            yield from child._take_shared(shared, f"{path}{key}.")

    def _warn_of_strays(self) -> None:
        children = set(map(id, self._children.values()))

        def has_stray(held: Any) -> bool:
            if isinstance(held, list | tuple | dict):
                return any(map(has_stray, held.values() if isinstance(held, dict) else held))
            return isinstance(held, Block) and id(held) not in children

        for name, held in vars(self).items():
            if isinstance(held, list | tuple | dict) and name[:2] != "__" and has_stray(held):
                warnings.warn(
                    f"{type(self).__name__}.{name} holds blocks that are not its children, so they "
                    "will not train or be saved; use register_child or nn.Sequential",
                    stacklevel=3,
                )

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """Returns the parameters by their paths of attributes, such as "features.0.weight"."""
        path = f"{prefix}." if prefix else ""
        found = {path + key: parameter for key, parameter in self._reg_params.items()}
        for key, child in self._children.items():
            found |= child._collect_params_with_prefix(path + key)
        return found

    @takes_device
    def initialize(
        self, init: Any = None, ctx: Any = None, verbose: bool = False, force_reinit: bool = False
    ) -> None:
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def hybridize(self, active: bool = True, **kwargs: Any) -> None:
        """Hybridizes every descendant that is a `HybridBlock`."""
        for child in self._children.values():
            child.hybridize(active, **kwargs)

    def cast(self, dtype: Any) -> None:
        for part in (*self._children.values(), *self.params.values()):
            part.cast(dtype)

    @takes_device
    def reset_ctx(self, ctx: Any) -> None:
        self.collect_params().reset_ctx(ctx)

    reset_device = reset_ctx

    def zero_grad(self) -> None:
        self.collect_params().zero_grad()

    def setattr(self, name: str, value: Any) -> None:
        """Sets an attribute, such as `grad_req` or `lr_mult`, of every parameter."""
        self.collect_params().setattr(name, value)

    # Calling it

    def forward(self, *args: Any) -> Any:
        raise Unimplemented(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any) -> Any:
        for hook in list(self._forward_pre_hooks.values()):
            hook(self, args)
        outputs = self._in_its_arrays(args)
        for hook in list(self._forward_hooks.values()):
            hook(self, args, outputs)
        return outputs

    def _in_its_arrays(self, inputs: tuple[Any, ...]) -> Any:
        """Calls the block on the class of arrays that it is written for. Its outputs have the class
        of its inputs."""
        if has_numpy(inputs):
            return as_numpy(self._on_numpy(inputs))
        if is_np_array() and self._runs_users_code and has_numpy(converted := as_numpy(inputs)):
            return as_classic(self._on_numpy(converted))  # one of Gluon's own layers calls it
        return self.forward(*inputs)

    @property
    def _runs_users_code(self) -> bool:
        return not type(self).__module__.startswith("refold.")

    def _on_numpy(self, inputs: tuple[Any, ...]) -> Any:
        return self.forward(*inputs)

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """`hook(block, inputs)` runs before each call."""
        return HookHandle().attach(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """`hook(block, inputs, outputs)` runs after each call."""
        return HookHandle().attach(self._forward_hooks, hook)

    def register_op_hook(self, callback: Callable[..., Any], monitor_all: bool = False) -> None:
        """Registers the callback with every hybridized descendant."""
        for child in self._children.values():
            child.register_op_hook(callback, monitor_all)

    def summary(self, *inputs: Any) -> None:
        """Runs the block, and prints the shapes and the number of parameters of each layer."""
        rows: list[summary.Row] = []

        def note(block: Block, inputs: Any, outputs: Any) -> None:
            shapes, own = summary.shapes_of(outputs), list(block.params.values())
            rows.append(summary.Row(type(block).__name__, shapes, own))

        with ExitStack() as hooks:
            for block in dict.fromkeys(self._descendants()):
                if getattr(block, "_active", False):
                    raise FailedCheck(f"call summary before {block.name!r} is hybridized")
                if not block._is_container:
                    hooks.enter_context(block.register_forward_hook(note))
            self(*inputs)
        print(summary.table(inputs, rows))

    # Files

    def save_parameters(self, filename: FileName, deduplicate: bool = False) -> None:
        """Saves the parameters by their paths of attributes, so any block of the same structure can
        load them. With `deduplicate`, a shared parameter is saved under only one path."""
        named = self._collect_params_with_prefix()
        if deduplicate:
            named = {path: x for x, path in {x: path for path, x in named.items()}.items()}
        save(filename, {path: parameter._reduce() for path, parameter in named.items()})

    @takes_device
    def load_parameters(
        self,
        filename: FileName,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Loads a file that names the parameters by path, by full name, or by name without the
        block's prefix."""
        arrays, states = read_params(filename)
        arrays |= states
        self._fill(
            arrays, Loading(ctx, allow_missing, ignore_extra, cast_dtype, dtype_source), filename
        )

    @takes_device
    def load_dict(
        self,
        param_dict: Mapping[str, Any],
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Like `load_parameters`, from a dict of arrays, which may be NumPy's."""
        arrays = {
            untagged(name): x if isinstance(x, NDArray) else array(x)
            for name, x in param_dict.items()
        }
        self._fill(
            arrays, Loading(ctx, allow_missing, ignore_extra, cast_dtype, dtype_source), "the dict"
        )

    def _fill(self, arrays: dict[str, NDArray], how: Loading, source: object) -> None:
        named = {x.name: x for x in self.collect_params().values()}
        self._adapt_saved(arrays, "")
        namings = [
            self._collect_params_with_prefix(),
            {name.removeprefix(self.prefix): parameter for name, parameter in named.items()},
            named,
            dict(self.collect_params().items()),
        ]
        how.fill(max(namings, key=lambda naming: len(naming.keys() & arrays)), arrays, source)

    def _adapt_saved(self, arrays: dict[str, NDArray], path: str) -> None:
        """Rearranges arrays that the other version of Gluon saved, for the block at `path`."""
        for key, child in self._children.items():
            child._adapt_saved(arrays, f"{path}{key}.")

    def save_params(self, filename: FileName) -> None:
        """Saves the parameters by name, without the block's prefix."""
        warnings.warn("save_params is deprecated; use save_parameters", stacklevel=2)
        self.collect_params().save(filename, strip_prefix=self.prefix)

    def load_params(
        self,
        filename: FileName,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> None:
        warnings.warn("load_params is deprecated; use load_parameters", stacklevel=2)
        self.load_parameters(filename, ctx, allow_missing, ignore_extra)

    def save(self, prefix: FileName) -> None:
        """Writes the block's structure to `PREFIX-model.json`, and its values to
        `PREFIX-model.params`."""
        with together():
            with writing(f"{prefix}-model.json") as file:
                file.write(json.dumps(self._structure(count())).encode())
            self.save_parameters(f"{prefix}-model.params")

    def _structure(self, numbers: Iterator[int]) -> dict[str, Any]:
        key = f"{type(self).__name__.lower()}{next(numbers)}"
        record = {"orig_name": self.name, **self._graph_record()}
        record["children"] = {child.name: path for path, child in self._children.items()}
        for child in self._children.values():
            record |= child._structure(numbers)
        return {key: record}

    def _graph_record(self) -> dict[str, Any]:
        return {}

    def load(self, prefix: FileName) -> None:
        """Reads what `save` wrote, into a block that was built in the same way."""
        with reading(f"{prefix}-model.json") as file:
            try:
                self._adopt_structure(json.load(file), count())
            except (ValueError, KeyError, TypeError) as error:
                raise Error(f"it does not describe this {type(self).__name__}: {error!r}") from None
        self.load_parameters(f"{prefix}-model.params")

    def _adopt_structure(self, parent: Mapping[str, Any], numbers: Iterator[int]) -> str:
        """Gives the block's children the keys that they had in the saved model. Returns the block's
        saved name."""
        record = parent[f"{type(self).__name__.lower()}{next(numbers)}"]
        names = [child._adopt_structure(record, numbers) for child in self._children.values()]
        if len(set(names)) == len(names):  # or the file cannot tell them apart
            keys = [record["children"][name] for name in names]
            self._children = OrderedDict(zip(keys, self._children.values(), strict=True))
        if record.get("hybridized"):
            self.hybridize()
        return str(record["orig_name"])

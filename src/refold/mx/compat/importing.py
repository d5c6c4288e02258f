"""Finding Refold's modules by MXNet's names, and saying so when one lacks a name."""

import dis
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pkgutil import resolve_name
from types import FrameType, ModuleType
from typing import Any

from refold.mx.compat import private
from refold.mx.compat.exceptions import MissingImport, MissingModule, MissingName

ALIASES = {
    "img": "image",
    "init": "initializer",
    "kv": "kvstore",
    "mod": "module",
    "mon": "monitor",
    "nd": "ndarray",
    "np": "numpy",
    "npx": "numpy_extension",
    "rnd": "random",
    "sym": "symbol",
    "viz": "visualization",
    "error": "base",
    "contrib.amp": "amp",
    "ndarray.np": "numpy",
    "ndarray.npx": "numpy_extension",
    "symbol.np": "numpy",
    "symbol.npx": "numpy_extension",
    "contrib.nd": "ndarray.contrib",
    "contrib.ndarray": "ndarray.contrib",
    "contrib.sym": "symbol.contrib",
    "contrib.symbol": "symbol.contrib",
    # MXNet's inner modules, whose names its packages hold too.
    "gluon.contrib.cnn.conv_layers": "gluon.nn.deformable",
    "gluon.contrib.data.sampler": "gluon.data.sampler",
    "gluon.contrib.nn.basic_layers": "gluon.nn.extra_layers",
    "gluon.contrib.rnn.conv_rnn_cell": "gluon.rnn.conv_rnn_cell",
    "gluon.contrib.rnn.rnn_cell": "gluon.rnn.variants",
    "image.image": "image",
    "io.io": "io",
    "ndarray.op": "ndarray",
    "ndarray.utils": "ndarray",
    "optimizer.optimizer": "optimizer",
    "symbol.op": "symbol",
}

_ROOT = "refold.mx"


def own_name(path: str) -> str | None:
    """Returns the module that serves as MXNet's `path`, such as "nd.random", if there is one."""
    first, dot, rest = path.partition(".")
    path = f"{ALIASES.get(first, first)}{dot}{rest}"
    name = f"{_ROOT}.{ALIASES.get(path, path)}".rstrip(".")
    return name if name in sys.modules or find_spec(name) else None


class _Package(ModuleType):
    """A package that applies `explain_missing` to each submodule, when Python imports it and sets
    it as an attribute."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}":
            explain_missing(value)
            if callable(vars(self).get(name)):  # it is imported again, by MXNet's name for it
                return
        super().__setattr__(name, value)


def explain_missing(module: ModuleType) -> None:
    """Makes a module, and all below it, import a submodule on first use and refuse any other name
    that it lacks. The module's own `__getattr__`, if it has one, is asked before that."""
    names = vars(module)
    fallback, is_package = names.get("__getattr__"), "__path__" in names
    if getattr(fallback, "__module__", None) == __name__:
        return

    def lookup(name: str) -> Any:
        path = f"{module.__name__}.{name}".removeprefix(f"{_ROOT}.")
        if path in private.NAMES:
            return resolve_name(private.NAMES[path])
        may_be_module = is_package and name.isidentifier() and not name.startswith("__")
        if may_be_module and (found := own_name(path)):
            names[name] = importlib.import_module(found)
            return names[name]
        message = f"Refold has no mx.{path}"
        try:
            if fallback and not name.startswith("_"):  # tools probe every module for such names
                return fallback(name)
        except MissingName as error:
            message = str(error)
        if _is_importing(sys._getframe(1)):
            raise MissingImport(message, name=module.__name__)
        raise MissingName(message)

    names["__getattr__"] = lookup
    if is_package:
        module.__class__ = _Package
        for name, child in list(sys.modules.items()):
            if name.rpartition(".")[0] == module.__name__:
                explain_missing(child)


def _is_importing(frame: FrameType) -> bool:
    """Returns whether the frame is running a `from ... import`, which would replace the message of
    an AttributeError."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


class _Redirection(MetaPathFinder, Loader):
    """Makes `import mxnet` give Refold's modules themselves, not second copies of them."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if package == "gluoncv" and inner:  # by now its package has taken the check for its own
            _excuse_pytorch(sys.modules[package])
        if package != "mxnet":
            return None
        if name := own_name(inner):
            return ModuleSpec(fullname, self, origin=name)
        if any(other.find_spec(fullname, path) for other in sys.meta_path if other is not self):
            return None
        raise MissingModule(f"Refold has no module {fullname}", name=fullname)

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever its loader leaves in sys.modules.
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(str(module.__spec__.origin))


def _excuse_pytorch(gluoncv: ModuleType) -> None:
    """Tells GluonCV that PyTorch is absent. GluonCV works without PyTorch, but refuses to load
    beside the version that Refold's extras install."""

    def absent(*_: object) -> None:
        raise ImportError("GluonCV's models for PyTorch are not checked for")

    vars(gluoncv)["_require_pytorch_version"] = absent


_REDIRECTION = _Redirection()


def install() -> None:
    """Makes `import mxnet`, and its submodules, give this package from now on."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "mxnet":
            del sys.modules[name]
    if _REDIRECTION not in sys.meta_path:
        sys.meta_path.insert(0, _REDIRECTION)
    private.take_mxnets_names(importlib.import_module("mxnet"))

"""Makes `import mxnet` give Refold's modules themselves, not second copies of them."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from refold.mx.refusals import GLUON, refuse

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
}


def own_name(path: str) -> str | None:
    """The module that serves as MXNet's `path`, such as "nd.random", if there is one."""
    first, dot, rest = path.partition(".")
    name = f"refold.mx.{ALIASES.get(first, first)}{dot}{rest}".rstrip(".")
    return name if name in sys.modules or find_spec(name) else None


class _Redirection(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if package == "mxnet" and (name := own_name(inner)):
            return ModuleSpec(fullname, self, origin=name)
        if fullname.startswith("mxnet.gluon."):
            refuse(fullname, GLUON)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever its loader leaves in sys.modules.
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(str(module.__spec__.origin))


_REDIRECTION = _Redirection()


def install() -> None:
    """Makes `import mxnet`, and its submodules, give this package from now on."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "mxnet":
            del sys.modules[name]
    if _REDIRECTION not in sys.meta_path:
        sys.meta_path.insert(0, _REDIRECTION)
    importlib.import_module("mxnet")

"""The prefixes of blocks. Names are MXNet's, since its exported files go by them."""

from __future__ import annotations

from collections import Counter
from typing import Any, Self

from refold.mx import name as naming
from refold.mx.compat.scopes import Scope
from refold.mx.gluon.parameter import ParameterDict


class NameScope(Scope):
    """Inside its `with` block, new blocks and symbols get a block's prefix before their own. An
    empty prefix changes nothing. The default scope belongs to no block."""

    def __init__(
        self,
        prefix: str = "",
        params: ParameterDict | None = None,
        counts: Counter[str] | None = None,
    ) -> None:
        """`counts` has the number of the block's children of each kind."""
        self._prefix, self._counts = prefix, counts
        self._params = params or ParameterDict()
        self._symbols = naming.Prefix(prefix)

    def __enter__(self) -> Self:
        if self._counts is not None:
            self._symbols.__enter__()
            super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._counts is not None:
            super().__exit__()
            self._symbols.__exit__()

    def _numbered(self, kind: str) -> str:
        if self._counts is None:
            return f"{naming.current().get(None, kind)}_"
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind] - 1}_"


def name_block(prefix: str | None, shared: Any, kind: str) -> tuple[str, ParameterDict]:
    """Returns a new block's full prefix, and the dict for its own parameters."""
    scope = NameScope._stack()[-1]
    own = scope._numbered(kind) if prefix is None else prefix
    if shared is None:
        params = ParameterDict(scope._params.prefix + own, scope._params._shared)
    else:
        params = ParameterDict(getattr(shared, "prefix", ""), shared)
    return scope._prefix + own, params

"""Automatic names for symbols."""

from collections import Counter

from refold.mx.compat.scopes import Innermost, Scope

__all__ = ["NameManager", "Prefix"]


class NameManager(Scope):
    """Numbers the unnamed symbols made inside its `with` block, from 0 for each operator."""

    current = Innermost()

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def get(self, name: str | None, hint: str) -> str:
        if name:
            return name
        self._counts[hint] += 1
        return f"{hint}{self._counts[hint] - 1}"


class Prefix(NameManager):
    """A name manager that puts `prefix` before the name of every operator."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        return self._prefix + super().get(name, hint)


def current() -> NameManager:
    return NameManager._stack()[-1]

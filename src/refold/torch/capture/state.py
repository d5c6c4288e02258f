"""All that a call may depend on in its model, read afresh before each call."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterable
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

_PLAIN = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})


class ModelState:
    """The call's tensors and then the model's, with a `key` that differs whenever a graph might:
    by any shape or type, flag, number, hook or setting in a module or its configuration."""

    def __init__(self, model: torch.nn.Module, arguments: Iterable[torch.Tensor]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self._facts: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._note_all([*arguments, model])
        self.key = tuple(self._facts)

    def _note_all(self, values: Iterable[Any]) -> None:
        add = self._facts.append
        for value in values:
            if type(value) in _PLAIN:
                add(value)
            elif isinstance(value, dict):
                if value:  # most are a module's tables of hooks, and empty
                    self._note_all(value)
                    self._note_all(value.values())
                add(len(value))
            elif isinstance(value, list | tuple | set | frozenset):
                self._note_all(value)
                add(len(value))
            elif id(value) in self._numbers:
                add((self._numbers[id(value)],))
            else:
                self._numbers[id(value)] = len(self._numbers)
                self._note_object(value)

    def _note_object(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            strides = value.stride() if value.layout is torch.strided else value.layout
            self._facts += value.shape, strides, value.dtype, value.device, value.requires_grad
        elif isinstance(value, torch.nn.Module) or _is_configuration(value):
            self.modules += [value] * isinstance(value, torch.nn.Module)
            self._facts.append(type(value))
            self._note_all(getattr(value, "__dict__", {}).values())
        else:
            self._facts.append(value if isinstance(value, FunctionType | Enum) else id(value))


def _is_configuration(value: Any) -> bool:
    """Other objects, such as a trainer, change all the time, and count only by identity."""
    is_record = dataclasses.is_dataclass(value) or hasattr(type(value), "to_dict")
    return isinstance(value, Namespace | SimpleNamespace) or (is_record and type(value) is not type)


def snapshot(modules: Iterable[torch.nn.Module]) -> Callable[[], None]:
    """What puts back their attributes, and the contents of those that are containers."""
    own = [vars(module) for module in modules]
    inner = [x for each in own for x in each.values() if isinstance(x, dict | list)]
    copies = [(container, container.copy()) for container in (*own, *inner)]

    def restore() -> None:
        for container, contents in copies:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)

    return restore

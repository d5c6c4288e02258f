"""What Refold keeps for one prepared model, or for one `train_step`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import torch

from refold import settings
from refold.compiler.function import MOST_VARIANTS, CompiledFunction
from refold.errors import Error
from refold.extents.families import Families
from refold.plan import Plan
from refold.support.recent import Recent
from refold.support.text import format_bytes
from refold.torch import internals
from refold.torch.capture.recorder import Precision

MOST_STRUCTURES = 6  # each new length brings another, which takes milliseconds to make


class Setting(NamedTuple):
    options: settings.Options
    is_pinned: bool  # by an argument, which outranks refold.options

    @classmethod
    def of(cls, memory: str | int | None) -> Self:
        with settings.options(memory=memory):
            options = settings.current_options(usual_threads=torch.get_num_threads())
        return cls(options, memory is not None)

    def now(self) -> settings.Options:
        memory = None if self.is_pinned else settings.chosen_memory()
        options = replace(self.options, memory=memory) if memory else self.options
        precision = settings.chosen_options().get("precision")
        return replace(options, precision=precision) if precision else options


class Preparation:
    """Every module of a prepared model refers to the same one."""

    leaves_room = False  # for an optimizer that it does not run

    def __init__(self, model: torch.nn.Module, setting: Setting) -> None:
        self.model, self.setting = model, setting
        self.function = CompiledFunction[Any]()
        self.structures: Recent[Any] = Recent(MOST_STRUCTURES)  # by the key of some records
        self.names: Any = None  # of its parts, once a trace has needed them
        self.families = Families[Any]()
        self.sequels: Recent[Any] = Recent(MOST_VARIANTS)  # by the form of an early trace
        self.small_operations: dict[Hashable, bool] = {}  # which lines have simply run
        self.layers_called: dict[str, frozenset[int] | None] = {}  # see `dropped_layers`
        self.paged: WeakSet[object] = WeakSet()  # the variants that have read from files
        self.last_plan: Plan | None = None
        self.largest_plan: Plan | None = None  # since the last update
        self._witness: tuple[torch.Tensor, int] | None = (
            None  # a weight that learns, and its version
        )
        self._has_announced = False
        self._weight_types: tuple[object, frozenset[torch.dtype]] = None, frozenset()

    def weight_types(self) -> frozenset[torch.dtype]:
        """Returns the types of the weights. It looks again only when that of the first changes."""
        first = next((weight.dtype for weight in self.model.parameters()), None)
        if first != self._weight_types[0]:
            self._weight_types = first, frozenset(x.dtype for x in self.model.parameters())
        return self._weight_types[1]

    def note_plan(self, plan: Plan, learnt: torch.Tensor | None) -> None:
        """Takes the plan of a step that is about to run, and a weight that it gives a gradient."""
        if self._witness and internals.version_of(self._witness[0]) != self._witness[1]:
            self.largest_plan, self._witness = None, None
        self.last_plan = plan
        if learnt is not None:
            self._witness = learnt, internals.version_of(learnt)
            self._announce(plan)
        if self.largest_plan is None or plan.peak_bytes >= self.largest_plan.peak_bytes:
            self.largest_plan = plan

    def _announce(self, plan: Plan) -> None:
        """Under a trainer, nothing else would show that Refold is at work."""
        if not self._has_announced and sys.stderr is not None and sys.stderr.isatty():
            memory = self.setting.now().memory
            allowed = format_bytes(memory) if isinstance(memory, int) else memory
            peak = format_bytes(plan.peak_bytes)
            print(f"refold: a training step peaks at {peak} (memory: {allowed})", file=sys.stderr)
        self._has_announced = True


class Scope:
    """The settings of one call of a prepared model. All that is computed from it follows them."""

    def __init__(self, preparation: Preparation) -> None:
        self.preparation, self.options = preparation, preparation.setting.now()
        self.wants_checkpoints = False
        self.reserved = 0  # bytes of a size that are left for an optimizer
        self.sightings = Counter[Hashable]()  # how often each line has met known tensors
        self.weight_types = preparation.weight_types()
        self._precisions: dict[torch.dtype | None, Precision] = {}

    @property
    def has_used_float16(self) -> bool:
        return any(torch.float16 in x.unrounded for x in self._precisions.values())

    def precision(self, autocast: torch.dtype | None) -> Precision:
        """A model with 16-bit weights computes as if they had been loaded in float32, and autocast
        only permits rounding. So results of those types are not rounded."""
        if autocast not in self._precisions:
            unrounded = self.weight_types | {autocast} if autocast else self.weight_types
            narrow = frozenset(dtype for dtype in unrounded if dtype.itemsize == 2)
            self._precisions[autocast] = Precision(narrow, autocast)
        return self._precisions[autocast]


def require_module(model: object, function: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")

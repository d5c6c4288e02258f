"""From gathered records to their trace, with the names that the model gives their parts."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch

from refold.errors import Error
from refold.extents.analysis import Sizing
from refold.support.recent import Recent
from refold.torch.layouts import CPU
from refold.torch.preparation import Preparation
from refold.torch.recording.dropped_layers import Completion, LayerList, completed, lists_that_drop
from refold.torch.recording.snapshots import Record, Snapshot
from refold.torch.recording.traces import Gathered, Input, Trace, TracedCall, joined

Shared = tuple[tuple[int, int], ...]  # positions in a late trace, each with one in an early trace


class Names:
    """What some models call their modules, weights and buffers. It keeps none of those alive."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        # By the id of each part: its name, its module, and the attribute of that which it is.
        self._parts: dict[int, tuple[str, weakref.ref[torch.nn.Module], str | None]] = {}
        self.lists: list[LayerList] = []
        self.strangers: set[int] = set()  # the ids of weights that were looked for and not found
        for model in models:
            for name, module in model.named_modules():
                owner = weakref.ref(module)
                self._parts[id(module)] = name or type(model).__name__, owner, None
                weights = module.named_parameters(recurse=False)
                for key, tensor in (*weights, *module.named_buffers(recurse=False)):
                    self._parts.setdefault(id(tensor), (f"{name}.{key}".lstrip("."), owner, key))
                if isinstance(module, torch.nn.ModuleList) and len(set(map(type, module))) == 1:
                    self.lists.append(LayerList(name, len(module)))

    def of(self, part: object) -> str | None:
        if id(part) not in self._parts:
            return None
        name, owner, key = self._parts[id(part)]
        return name if (getattr(owner(), key, None) if key else owner()) is part else None


def _names_in(preparations: Sequence[Preparation], gathered: Gathered) -> Names:
    """Going through a model takes longer than all else here, so only a new weight has that done."""
    weights = [x.original for x in gathered.inputs if isinstance(x.original, torch.nn.Parameter)]
    names: Names | None = preparations[0].names
    if names is None or not all(names.of(x) or id(x) in names.strangers for x in weights):
        names = preparations[0].names = Names([x.model for x in preparations])
        names.strangers = {id(x) for x in weights if not names.of(x)}
    return names


class Structure:
    """What is known about the records of one key. Only their Python numbers can differ."""

    def __init__(self, gathered: Gathered, preparations: Sequence[Preparation]) -> None:
        names = _names_in(preparations, gathered)
        self._lists = names.lists
        self._inputs = tuple([_input(x, names.of(x.original)) for x in gathered.inputs])
        self._calls, name = [], "loss"
        for x, inputs in zip(gathered.records, gathered.references, strict=True):
            name = "loss" if x.module is None else names.of(x.module) or name
            self._calls.append(
                TracedCall(x.operation, inputs, (), name, x.is_backward, x.is_checked)
            )
        self._results, self._preparation = gathered.results, preparations[0]
        self._numbered = [at for at, record in enumerate(gathered.records) if record.numbers]
        made = [y.layout.device for call in self._calls for y in call.operation.results]
        devices = {*made, *[x.layout.device for x in self._inputs]} - {CPU}
        if len(devices) > 1:
            raise Error(f"a step runs on one device, not on {', '.join(sorted(map(str, devices)))}")
        self._device = devices.pop() if devices else CPU
        self._traces, self._joined = Recent[Trace](2), Recent[Trace](2)
        self._completions = Recent[Completion](2)

    def trace_for(self, records: Sequence[Record]) -> Trace:
        numbers = [records[at].numbers for at in self._numbered]

        def trace() -> Trace:
            calls = list(self._calls)
            for at, own in zip(self._numbered, numbers, strict=True):
                calls[at] = calls[at]._replace(numbers=own)
            return Trace(self._inputs, tuple(calls), self._results, self._device)

        return self._traces.get(repr(numbers), trace)

    def joined(self, early: Trace, late: Trace, inputs: Shared, calls: Shared) -> Trace:
        """Returns one trace for a forward pass that has run, and a trace of this structure."""
        key = early, late, inputs, calls
        return self._joined.get(key, lambda: joined(early, late, dict(inputs), dict(calls)))

    def completion(self, trace: Trace) -> Completion:
        """Returns the trace with a place for each layer that the model sometimes leaves out."""
        layers = self._preparation.layers_called
        return self._completions.get(
            (trace, sum(called is None for called in layers.values())),
            lambda: completed(trace, lists_that_drop(trace, self._lists, layers)),
        )


def _input(snapshot: Snapshot, name: str | None) -> Input:
    if name is not None or isinstance(snapshot.original, torch.nn.Parameter):
        sizing = Sizing.WEIGHT
    elif snapshot.original is not None and not snapshot.requires_grad:
        sizing = Sizing.DATA
    else:
        sizing = Sizing.UNKNOWN
    return Input(
        name or "input", snapshot.layout, snapshot.requires_grad, snapshot.is_weight, sizing
    )

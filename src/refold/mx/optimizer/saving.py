"""An updater as a NumPy archive, which unlike a pickle runs nothing when it is loaded.

Beside the arrays it has two entries of JSON. "layout" lists the index and the state of each
weight. "optimizer", which the earliest files lack, describes the optimizer and its schedule.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx import lr_scheduler
from refold.mx.context import cpu
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.base import OPTIMIZERS, Index, Optimizer

States = dict[Index, Any]

_PROGRESS = ("_index_update_count", "num_update", "begin_num_update")
_ELSEWHERE = ("lr_scheduler", "param_dict")


def dumps(states: States, optimizer: Optimizer, with_settings: bool) -> bytes:
    """Serialises the states with the optimizer's progress or, with `with_settings`, all its
    attributes."""
    arrays: dict[str, Any] = {}

    def described(owner: object, names: Iterable[str]) -> dict[str, Any]:
        attributes = {}
        for name in names:
            with suppress(Error):  # a function, say: the script that loads the rest supplies it
                attributes[name] = _encoded(getattr(owner, name), arrays)
        return {"class": type(owner).__name__, "attributes": attributes}

    layout = [[_encoded(i, arrays), _encoded(state, arrays), None] for i, state in states.items()]
    names = vars(optimizer) if with_settings else (*_PROGRESS, *optimizer._progress)
    record = described(optimizer, [name for name in names if name not in _ELSEWHERE])
    schedule = optimizer.lr_scheduler
    record["schedule"] = None
    if schedule is not None:
        record["schedule"] = described(schedule, getattr(schedule, "__dict__", ()))
    record["whole"], archive = with_settings, io.BytesIO()
    np.savez(archive, layout=json.dumps(layout), optimizer=json.dumps(record), **arrays)
    return archive.getvalue()


def loads(saved: bytes, optimizer: Optimizer) -> tuple[States, Optimizer]:
    """Returns the states and the optimizer to go on with. That is `optimizer`, brought to where the
    saved one was, unless one of another class was saved with its settings."""
    try:
        with np.load(io.BytesIO(saved), allow_pickle=False) as archive:
            layout = json.loads(str(archive["layout"]))
            states = {_decoded(i, archive): _decoded(state, archive) for i, state, _ in layout}
            if "optimizer" not in archive:
                return _resume_earliest(states, layout, optimizer), optimizer
            record = json.loads(str(archive["optimizer"]))
            for part in filter(None, (record, record["schedule"])):
                part["attributes"] = {
                    n: _decoded(x, archive) for n, x in part["attributes"].items()
                }
            return states, _resume(record, optimizer)
    except Error:
        raise
    except _DAMAGE:
        raise Error(
            "these are not optimizer states saved by Refold; MXNet's are pickles, which are "
            "never loaded"
        ) from None


_DAMAGE = ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error


def _resume(record: Mapping[str, Any], optimizer: Optimizer) -> Optimizer:
    schedule, saved = optimizer.lr_scheduler, record["schedule"]
    if record["whole"]:
        schedule = _schedule_like(saved["class"], schedule) if saved else None
        if not _is_named(optimizer, record["class"]):
            optimizer = OPTIMIZERS.create(record["class"])
    # A new schedule catches up with the counts by itself, but one that has run cannot go back.
    is_ahead = optimizer.num_update > record["attributes"]["num_update"]
    if saved and _is_named(schedule, saved["class"]) and (record["whole"] or is_ahead):
        vars(schedule).update(saved["attributes"])
    vars(optimizer).update(record["attributes"], lr_scheduler=schedule)
    return optimizer


def _is_named(thing: object, name: str) -> bool:
    return type(thing).__name__ == name


def _schedule_like(name: str, present: Any) -> Any:
    if _is_named(present, name):
        return present
    if name not in lr_scheduler.__all__:
        raise Error(f"the saved optimizer follows a {name}; give this one such an lr_scheduler")
    return object.__new__(getattr(lr_scheduler, name))


def _resume_earliest(states: States, layout: list[Any], optimizer: Optimizer) -> States:
    """Resumes from the earliest format, which has counts only if the optimizer was dumped, and puts
    any master copy first."""
    if counts := {index: count for index, _, count in layout if count is not None}:
        optimizer._index_update_count, optimizer.num_update = counts, max(counts.values())
    return {
        index: optimizer._ordered(x) if optimizer.multi_precision and isinstance(x, tuple) else x
        for index, x in states.items()
    }


def _encoded(part: Any, arrays: dict[str, Any]) -> Any:
    """Returns a part of a state as JSON data, and adds its arrays to `arrays`."""
    if isinstance(part, NDArray) or (isinstance(part, np.ndarray) and not part.dtype.hasobject):
        arrays[name := f"array{len(arrays)}"] = part._values if isinstance(part, NDArray) else part
        return {"array" if isinstance(part, NDArray) else "numpy": name}
    if isinstance(part, tuple):
        return [_encoded(item, arrays) for item in part]
    if isinstance(part, list):
        return {"list": _encoded(tuple(part), arrays)}
    if isinstance(part, dict):
        return {"dict": _encoded(tuple(part.items()), arrays)}
    part = part.item() if isinstance(part, np.generic) else part
    if part is None or isinstance(part, int | float | str):
        return part
    raise Error(f"cannot save an optimizer state that holds a {type(part).__name__}")


def _decoded(part: Any, arrays: Mapping[str, Any]) -> Any:
    match part:
        case list():
            return tuple(_decoded(item, arrays) for item in part)
        case {"list": items}:
            return list(_decoded(items, arrays))
        case {"dict": items}:
            return dict(_decoded(items, arrays))
        case {"numpy": name}:
            return arrays[name]
        case dict():
            return NDArray._holding(arrays[part["array"]], cpu())
    return part

"""Whether this thread records on the tape, and whether its layers behave as in training."""

import threading
from typing import Any

from refold.settings import chosen_memory, current_memory


class _Modes(threading.local):
    recording = False
    training = False
    trace: Any = None  # the `Trace` that its calls add to, while a block is traced
    usual_memory: str | int | None = None  # the environment's setting, which is slow to read


modes = _Modes()


def recording_memory() -> str | int:
    """Returns the memory setting. The environment is read once for each spell of recording."""
    if chosen := chosen_memory():
        return chosen
    if modes.usual_memory is None:
        modes.usual_memory = current_memory()
    return modes.usual_memory


class ModeScope:
    """Sets the modes inside a `with` block. None leaves one as it is."""

    def __init__(self, recording: bool | None, training: bool | None = None) -> None:
        self._recording, self._training = recording, training
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append((modes.recording, modes.training))
        if self._recording is not None:
            modes.usual_memory = None
            modes.recording = bool(self._recording)
        if self._training is not None:
            modes.training = bool(self._training)

    def __exit__(self, *exception: object) -> None:
        modes.recording, modes.training = self._outer.pop()

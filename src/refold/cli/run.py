"""`refold run`: becomes the Python that runs a script, with Refold as its MXNet."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from refold.settings import environment_for
from refold.system import become


def run(
    script: Path,
    arguments: Sequence[str],
    memory: str | int | None,
    threads: int | None,
    gpu_as_cpu: bool,
) -> NoReturn:
    environment = environment_for(memory, threads, gpu_as_cpu)
    paths = str(Path(__file__).with_name("shim")), environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    become([sys.executable, "--", str(script), *arguments], environment)

"""The settings that users choose. Only this module reads Refold's own environment variables."""

import math
import operator
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refold.errors import Error
from refold.system import usable_cpus

MEMORY_MODES = ("keep", "auto", "sublinear")
PRECISIONS = ("full", "half")
MOST_THREADS = 1024
WORKER_TIMEOUT, LONGEST_TIMEOUT = 600, 1_000_000  # seconds

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_chosen: ContextVar[Mapping[str, Any]] = ContextVar("options")
_defaults: dict[str, Any] = {}  # of every thread


@dataclass(frozen=True)
class Options:
    """The settings that a step is compiled with. `options` describes them."""

    memory: str | int = "auto"  # one of MEMORY_MODES, or a budget in bytes
    fuse: bool = True
    stream: bool = True
    threads: int = 1
    tf32: bool = False
    precision: str = "full"  # one of PRECISIONS


@contextmanager
def options(
    *,
    memory: str | int | None = None,
    fuse: bool | None = None,
    stream: bool | None = None,
    threads: int | None = None,
    tf32: bool | None = None,
    precision: str | None = None,
) -> Iterator[None]:
    """Settings for the graphs that this thread binds or plans inside the `with` block.

    `memory` is "keep", "auto", "sublinear", or a size such as 500_000_000, "1.5GB" or "400MiB".
    `tf32` lets a GPU round the inputs of float32 products to 10 bits, for its tensor cores.
    `precision="half"` lets products round their factors, at least as finely as bfloat16 does.
    Blocks nest; a setting left out keeps its value.
    """
    chosen = dict(_chosen.get({}))
    if memory is not None:
        chosen["memory"] = parse_memory(memory, "memory")
    if threads is not None:
        chosen["threads"] = _parse_threads(threads, "threads")
    if precision is not None:
        if precision not in PRECISIONS:
            raise Error(f'precision must be "full" or "half", not {precision!r}')
        chosen["precision"] = precision
    for name, switch in (("fuse", fuse), ("stream", stream), ("tf32", tf32)):
        if switch is not None:
            if switch not in (True, False):
                raise Error(f"{name} must be True or False, not {switch!r}")
            chosen[name] = bool(switch)
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)


def set_default_precision(precision: str) -> None:
    """Sets the precision of every thread, wherever no `options` block chooses one."""
    _defaults["precision"] = precision


def current_options(usual_threads: int | None = None) -> Options:
    """The settings in force.

    Each comes from the first that sets it: an `options` block, Refold's environment variables,
    MXNet's, or the default.
    """
    chosen = {**_defaults, **_chosen.get({})}
    if "memory" not in chosen:
        chosen["memory"] = _memory_from_environment()
    if "tf32" not in chosen:
        chosen["tf32"] = os.environ.get("MXNET_CUDA_TENSOR_OP_MATH_ALLOW_CONVERSION") == "1"
    if "threads" not in chosen:
        if threads := os.environ.get("REFOLD_THREADS"):
            chosen["threads"] = _parse_threads(threads, "REFOLD_THREADS")
        else:
            chosen["threads"] = usual_threads or _share_of_cpus()
    return Options(**chosen)


def _share_of_cpus() -> int:
    """This process's share of the CPUs, which torchrun's workers on one machine divide."""
    given = os.environ.get("LOCAL_WORLD_SIZE", "")
    workers = max(int(given), 1) if given.isdecimal() else 1
    share = usable_cpus() // workers
    return min(max(share, 1), MOST_THREADS)


def missing_launch_variables() -> list[str]:
    """The environment variables that torchrun sets for a worker, and this process lacks."""
    needed = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    return [name for name in needed if not os.environ.get(name)]


def worker_timeout() -> float:
    """How many seconds a worker waits for the others before it gives them up."""
    given = os.environ.get("REFOLD_WORKER_TIMEOUT") or WORKER_TIMEOUT
    with suppress(ValueError):
        if 1 <= float(given) <= LONGEST_TIMEOUT:
            return float(given)
    raise Error(f"REFOLD_WORKER_TIMEOUT must be from 1 to {LONGEST_TIMEOUT} seconds, not {given!r}")


def chosen_options() -> Mapping[str, Any]:
    """The settings that the enclosing `options` blocks give, by name."""
    return _chosen.get({})


def current_memory() -> str | int:
    """Returns `current_options().memory`, and takes far less time."""
    return chosen_memory() or _memory_from_environment()


def current_precision() -> str:
    """Returns `current_options().precision`, and takes far less time."""
    return str(chosen_options().get("precision") or _defaults.get("precision", "full"))


def chosen_memory() -> str | int | None:
    return chosen_options().get("memory")


def cache_folder() -> Path | None:
    """Where plans and machine code are kept. An empty REFOLD_CACHE keeps none."""
    if (chosen := os.environ.get("REFOLD_CACHE")) is not None:
        return Path(chosen) if chosen else None
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refold"
    except RuntimeError:  # no home folder
        return None


def gluon_repository() -> str:
    """Where scripts fetch Gluon's models and data sets from. It ends in a slash."""
    usual = "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com"
    return os.environ.get("MXNET_GLUON_REPO", usual).rstrip("/") + "/"


def runs_gpu_on_cpu() -> bool:
    """Whether the CPU stands in for every GPU that a script names."""
    return os.environ.get("REFOLD_GPU_AS_CPU") == "1"


def interprets_gpu() -> bool:
    """Whether Triton's interpreter stands in for every GPU, on CPU tensors."""
    return os.environ.get("REFOLD_GPU_AS_CPU") == "triton"


def records_cuda_graphs() -> bool:
    return os.environ.get("REFOLD_CUDA_GRAPHS") != "0"


def environment_for(
    memory: str | int | None, threads: int | None, gpu_as_cpu: bool
) -> dict[str, str]:
    """The environment of a process that is to start with these settings."""
    chosen = {"MEMORY": memory, "THREADS": threads, "GPU_AS_CPU": int(gpu_as_cpu)}
    return dict(os.environ) | {f"REFOLD_{name}": str(x) for name, x in chosen.items() if x}


def widest_vector_bytes() -> float:
    """A limit on the vectors that generated code uses, whatever the processor has."""
    bits = os.environ.get("REFOLD_VECTOR_BITS")
    if not bits:
        return math.inf
    if bits not in ("128", "256", "512"):
        raise Error(f"REFOLD_VECTOR_BITS must be 128, 256 or 512, not {bits!r}")
    return int(bits) // 8


def verifies_passes() -> bool:
    """Whether the graph is checked after every pass, as it is in the tests."""
    return os.environ.get("REFOLD_VERIFY") == "1"


def prints_after(name: str) -> bool:
    """Whether the graph is printed after the pass of that name."""
    passes = os.environ.get("REFOLD_PRINT", "").split(",")
    return name in passes or "all" in passes


def _memory_from_environment() -> str | int:
    if memory := os.environ.get("REFOLD_MEMORY"):
        return parse_memory(memory, "REFOLD_MEMORY")
    if os.environ.get("MXNET_BACKWARD_DO_MIRROR") == "1":
        return "sublinear"
    return "keep" if os.environ.get("MXNET_MEMORY_OPT") == "0" else "auto"


def parse_memory(given: Any, name: str) -> str | int:
    """Returns a mode, or a size in bytes. `name` is the setting's, for the error message."""
    size = math.nan
    if isinstance(given, str):
        text = given.strip().lower()
        if text in MEMORY_MODES:
            return text
        if match := re.fullmatch(r"([\d_.]+(?:e\d+)?)\s*([a-z]*)", text):
            with suppress(ValueError, KeyError):
                size = float(match[1]) * _UNITS[match[2]]
    elif not isinstance(given, bool):
        with suppress(TypeError, OverflowError):
            size = float(given)
    if not 1 <= size < math.inf:
        raise Error(
            f"{name} must be 'keep', 'auto', 'sublinear' or a size such as 500_000_000, '1.5GB' "
            f"or '400MiB', not {given!r}"
        )
    return int(size)


def _parse_threads(given: Any, name: str) -> int:
    with suppress(TypeError, ValueError):
        count = int(given) if isinstance(given, str) else operator.index(given)
        if 1 <= count <= MOST_THREADS and not isinstance(given, bool):
            return count
    raise Error(f"{name} must be a whole number from 1 to {MOST_THREADS}, not {given!r}")

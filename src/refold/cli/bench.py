"""`refold bench`: what a step really takes."""

import json
import math
import statistics
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from refold.cli.measure import Meter, in_new_process
from refold.cli.model import Files, Model, Named, fill_at_random
from refold.cli.terminal import Advance, Rows, format_seconds, heading, progress_bar, say
from refold.ir.types import Shape
from refold.report.contents import Detail
from refold.report.findings import format_setting
from refold.runtime.profile import time_kernels
from refold.settings import Options, current_options, options
from refold.support.text import format_bytes, some_names

SECONDS, LEAST_STEPS, MOST_STEPS = 3.0, 3, 1000  # unless the user gives a number of steps
PROFILED_STEPS = 3
KERNELS_SHOWN = 10


@dataclass(frozen=True)
class Trial:
    """What a measuring process is to run."""

    files: Files
    settings: Options
    shapes: Named[Shape]
    dtypes: Named[str]
    inference: bool
    joint: bool
    steps: int | None  # 0 only compiles


def bench(files: Files, as_json: bool, **given: Any) -> None:
    trial = Trial(files, current_options(), **given)
    with progress_bar() as advance:
        # The first process fills the cache, so that the second is measured without the compiler.
        advance("Planning and compiling", None)
        first = in_new_process(partial(_measure, replace(trial, steps=0)), advance)
        result = in_new_process(partial(_measure, trial), advance) | first
    if as_json:
        print(json.dumps(result, indent=2))
        return

    setting, threads = format_setting(trial.settings.memory), trial.settings.threads
    say(f"{files.name}: {result['step']}, memory={setting}, threads={threads}", "bold")
    say()
    step, fastest, slowest, first_step = (
        format_seconds(result[f"{name}_seconds"]) for name in ("step", "min", "max", "first_step")
    )
    rows = Rows("", ">", "")
    rows.add("step", step, f"the median of {result['steps']}, from {fastest} to {slowest}")
    rows.add("first step", first_step, "with any planning and compiling that was not cached")
    rows.add("planned peak", format_bytes(result["peak_bytes"]), "tensors")
    rows.add(
        "measured peak", format_bytes(result["measured_bytes"]), "the process, over its imports"
    )
    rows.show()
    heading(f"The slowest of {result['kernels']} kernels")
    rows = Rows(">time", ">share", "pass", "nodes")
    for kernel in result["slowest"]:
        nodes = some_names(kernel["nodes"])
        if kernel["slices"] > 1:
            nodes += f" in {kernel['slices']} slices"
        rows.add(format_seconds(kernel["seconds"]), f"{kernel['share']:.1%}", kernel["pass"], nodes)
    rows.show()


def _measure(trial: Trial, advance: Advance) -> dict[str, Any]:
    """Runs the trial in this process, and returns its figures as `--json` prints them."""
    meter = Meter()
    with options(**asdict(trial.settings)):
        job = Model(trial.files).job(trial.shapes, trial.dtypes, trial.inference, trial.joint)
        executor, unset = job.bind()
    fill_at_random(unset)
    for name, array in unset.items():
        if name not in job.inputs and array.ndim > 1:  # weights that let nothing overflow
            array[...] = (array - 0.5) * (2 / math.sqrt(math.prod(array.shape[1:]) or 1))

    def step() -> float:
        start = time.perf_counter()
        if trial.inference:
            executor.forward()
        elif trial.joint:
            executor.forward_backward()
        else:
            executor.forward(is_train=True)
            executor.backward()
        return time.perf_counter() - start

    first = step()
    if trial.steps == 0:
        return {"first_step_seconds": first}
    times = [step()]
    steps = trial.steps or min(max(round(SECONDS / times[0]), LEAST_STEPS), MOST_STEPS)
    while len(times) < steps:
        advance("Measuring", len(times) / steps)
        times.append(step())
    measured = meter.peak_bytes()

    advance("Timing each kernel", None)
    assert executor._last is not None
    assert executor._last.frame is not None
    plan = executor.plan
    seconds = time_kernels(executor._last.frame, min(steps, PROFILED_STEPS))
    backward = Detail.unpack(plan._detail).chosen.backward
    slowest = sorted(range(len(seconds)), key=lambda at: -seconds[at])[:KERNELS_SHOWN]
    return {
        "step": str(job),
        "memory": trial.settings.memory,
        "threads": trial.settings.threads,
        "steps": steps,
        "step_seconds": statistics.median(times),
        "min_seconds": min(times),
        "max_seconds": max(times),
        "peak_bytes": plan.peak_bytes,
        "measured_bytes": measured,
        "kernels": len(plan.steps),
        "slowest": [
            {
                "nodes": plan.steps[at].nodes,
                "pass": "forward" if at < backward else "backward",
                "slices": plan.steps[at].slices,
                "seconds": seconds[at],
                "share": seconds[at] / sum(seconds),
            }
            for at in slowest
        ],
    }

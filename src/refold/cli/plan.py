"""`refold plan`: where the memory goes, and what the other settings would cost."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from refold.cli.batch import with_largest_batch
from refold.cli.model import Files, Job, Model, Named
from refold.cli.terminal import Advance, Rows, draw_bar, heading, progress_bar, say
from refold.errors import BudgetError, Error
from refold.ir.types import Shape
from refold.mx.formats.files import writing
from refold.plan import Plan
from refold.report.findings import USES, Alternative, Findings, format_setting, share
from refold.report.page import render
from refold.settings import MEMORY_MODES, current_options, options
from refold.support.text import format_bytes, some_names

MOST_COMPARED = 5000  # kernels; with more, other settings are planned only if they are asked for
BUDGETS_ON_CURVE = 3
LOOPS_SHOWN = 4
BAR_CELLS = 30


def plan(
    files: Files,
    shapes: Named[Shape],
    dtypes: Named[str],
    inference: bool,
    joint: bool,
    as_json: bool,
    html: Path | None,
    max_batch: bool,
    compare: Sequence[str | int] | None,
) -> None:
    setting = current_options().memory
    if max_batch and not isinstance(setting, int):
        raise Error("--max-batch needs a budget, such as --memory 2GiB")
    if html:
        files.require_writable(html)
    batch = None
    with progress_bar() as advance:
        advance("Loading", None)
        job = Model(files).job(shapes, dtypes, inference, joint)
        if max_batch:
            batch, job = with_largest_batch(job, int(setting), advance)
        chosen = _plan(job, setting, advance)
        findings = Findings(chosen, setting, job.inputs)
        others = _others(job, findings, compare, bool(html), advance)
        findings = Findings(chosen, setting, job.inputs, others)
    if html:
        with writing(html) as file:
            file.write(render(findings, files.name, str(job)).encode())
    if as_json:
        data = _as_data(findings, job)
        if batch:
            data["max_batch"] = batch
        print(json.dumps(data, indent=2))
        return
    if batch:
        say(f"The largest batch that fits in {findings.chosen.label} is {batch}.", "bold green")
        say()
    say(f"{files.name}: {job}, memory={findings.chosen.label}", "bold")
    _show(findings)
    if html:
        say()
        say(f"Wrote {html}")


def _plan(job: Job, setting: str | int, advance: Advance) -> Plan:
    advance(f"Planning with memory={format_setting(setting)}", None)
    with options(memory=setting):
        return job.plan()


def _others(
    job: Job, findings: Findings, asked: Sequence[str | int] | None, curve: bool, advance: Advance
) -> list[Alternative]:
    """Plans the settings to compare with: those `asked` for, or else the named modes.

    With `curve`, it adds a few budgets for the report's chart. A plan knows its `keep`, so that one
    is never planned again.
    """

    def planned(setting: str | int) -> Alternative:
        return Alternative.of(setting, _plan(job, setting, advance))

    known = "keep", findings.chosen.setting
    if asked is not None:
        return [planned(setting) for setting in asked if setting not in known]
    if len(findings.kept.nanoseconds) > MOST_COMPARED:
        return []
    others = [planned(setting) for setting in MEMORY_MODES if setting not in known]
    peaks = {x.setting: x.peak_bytes for x in (*others, findings.chosen)}
    low, high = peaks["sublinear"], peaks["auto"]
    if curve and high > 1.5 * low:  # the bend of the curve lies between the two
        for number in range(1, BUDGETS_ON_CURVE + 1):
            budget = low * (high / low) ** (number / (BUDGETS_ON_CURVE + 1))
            with suppress(BudgetError):
                others.append(planned(_rounded(budget)))
    return others


def _rounded(size: float) -> int:
    """Rounds a size to two significant digits of its unit."""
    unit = 1 << (int(size).bit_length() - 1) // 10 * 10
    return int(float(f"{size / unit:.2g}") * unit)


def _show(findings: Findings) -> None:
    plan = findings.plan
    heading(f"Peak {format_bytes(plan.peak_bytes)}")
    rows = Rows("", ">", ">", "")
    for part, size in findings.split.items():
        if size or part != "padding":
            bar = draw_bar(round(BAR_CELLS * size / (plan.peak_bytes or 1)))
            rows.add(part, format_bytes(size), share(size, plan.peak_bytes), bar)
    rows.show()

    heading(f"Largest at the peak, while this runs: {some_names(findings.peak_nodes)}")
    rows = Rows("node", "holds", "type", ">size")
    for tensor in findings.largest:
        rows.add(tensor.name, USES[tensor.use], tensor.type, format_bytes(tensor.size))
    rows.show()

    heading("How it saves memory")
    rows = Rows("", "")
    rows.add("recomputed", some_names(plan.recomputed))
    loops = [f"{some_names(x.nodes)} in {x.slices} {x.pieces}" for x in plan.streamed[:LOOPS_SHOWN]]
    if len(plan.streamed) > LOOPS_SHOWN:
        loops.append(f"and {len(plan.streamed) - LOOPS_SHOWN} more loops")
    for number, line in enumerate(loops or ["nothing"]):
        rows.add("" if number else "streamed", line)
    rows.add("time", f"{plan.extra_time:+.1%} over keep, as predicted")
    rows.show()

    heading("Settings")
    rows = Rows("memory", ">peak", ">of keep", ">time", ">recomputed", ">loops", "")
    for other in findings.alternatives:
        is_chosen = other == findings.chosen
        rows.add(
            other.label,
            format_bytes(other.peak_bytes),
            share(other.peak_bytes, findings.kept.peak_bytes),
            f"{other.extra_time:+.1%}",
            str(other.recomputed),
            str(other.loops),
            "<- shown above" if is_chosen else "",
            style="bold" if is_chosen else "",
        )
    rows.show()


def _as_data(findings: Findings, job: Job) -> dict[str, object]:
    plan = findings.plan
    return {
        "memory": findings.chosen.setting,
        "inference": job.inference,
        "shapes": job.shapes,
        "peak_bytes": plan.peak_bytes,
        "arena_bytes": plan.arena_bytes,
        "live_bytes": plan.live_bytes,
        "extra_time": plan.extra_time,
        "kernels": len(plan.steps),
        "split": findings.split,
        "largest": [
            {"node": x.name, "holds": USES[x.use], "type": x.type, "bytes": x.size}
            for x in findings.largest
        ],
        "recomputed": plan.recomputed,
        "streamed": [
            {"nodes": loop.nodes, "slices": loop.slices, "tiled": loop.tiled}
            for loop in plan.streamed
        ],
        "settings": [
            {"memory": x.setting, "peak_bytes": x.peak_bytes, "extra_time": x.extra_time}
            for x in findings.alternatives
        ],
    }

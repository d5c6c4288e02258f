"""The report: one page that needs nothing else. Its words and tables are written here, and
`charts.js` draws the rest from the data in it."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from string import Template

from refold.report.contents import PlanContents
from refold.report.findings import USES, Findings, levels, share
from refold.support.text import format_bytes, printable, some_names

NAMES_LISTED = 200
LOOPS_LISTED = 12
FRAME_PIXELS = 1420


def notebook_frame(plan: PlanContents) -> str:
    """Returns the page in an iframe, so that neither it nor the notebook can touch the other."""
    page = escape(render(Findings(plan), "Memory plan", f"{len(plan.steps):,} kernels"))
    style = f"width:100%;height:{FRAME_PIXELS}px;border:0"
    return f'<iframe title="Memory plan" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'  # noqa: E501


def render(findings: Findings, title: str, subtitle: str) -> str:
    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    return Template(asset("page.html")).substitute(
        style=asset("page.css"),
        script=asset("charts.js"),
        data=json.dumps(_chart_data(findings), separators=(",", ":")).replace("<", "\\u003c"),
        title=_text(title),
        subtitle=_text(subtitle),
        figures=_figures(findings),
        split=_split(findings),
        summit=_text(some_names(findings.peak_nodes)),
        largest=_largest(findings),
        settings=_settings(findings),
        savings=_savings(findings.plan),
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _figures(findings: Findings) -> str:
    plan, kept = findings.plan, findings.kept.peak_bytes
    setting = f"memory={findings.chosen.label}" if findings.chosen.setting else "this plan"
    figures = (
        (format_bytes(plan.peak_bytes), f"peak with {setting}"),
        (share(plan.peak_bytes, kept), f"of {format_bytes(kept)} with keep"),
        (f"{plan.extra_time:+.1%}", "time over keep, predicted"),
        (f"{len(plan.steps):,}", "kernels"),
    )
    return "".join(f"<div><b>{_text(big)}</b>{_text(small)}</div>" for big, small in figures)


def _split(findings: Findings) -> str:
    parts = {part: size for part, size in findings.split.items() if size}
    names = {} if findings.inputs else {"weights": "weights and inputs"}
    bar = "".join(f'<i class="{part}" style="flex:{size}"></i>' for part, size in parts.items())
    keys = "".join(
        f'<span><i class="{part}"></i>{names.get(part, part)} <b>{format_bytes(size)}</b></span>'
        for part, size in parts.items()
    )
    return f'<div class="bar">{bar}</div><div class="keys">{keys}</div>'


def _table(titles: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Returns an HTML table. Each row is given as its CSS class and its cells."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(
        f'<tr class="{kind}">{"".join(f"<td>{_text(cell)}</td>" for cell in cells)}</tr>'
        for kind, cells in rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _largest(findings: Findings) -> str:
    rows = [
        (f"of-{USES[x.use]}", (x.name, USES[x.use], x.type, format_bytes(x.size)))
        for x in findings.largest
    ]
    return _table(("node", "holds", "type", "size"), rows)


def _settings(findings: Findings) -> str:
    rows = [
        (
            "chosen" if x == findings.chosen else "",
            (
                x.label,
                format_bytes(x.peak_bytes),
                f"{x.extra_time:+.1%}",
                f"{x.recomputed:,}",
                f"{x.loops:,}",
            ),
        )
        for x in findings.alternatives
    ]
    return _table(("memory", "peak", "time", "recomputed", "loops"), rows)


def _savings(plan: PlanContents) -> str:
    def listed(summary: str, names: Sequence[str]) -> str:
        shown = _text(", ".join(names[:NAMES_LISTED]))
        if len(names) > NAMES_LISTED:
            shown += f" and {len(names) - NAMES_LISTED:,} more"
        return f"<details><summary>{summary}</summary><p>{shown}</p></details>"

    lines = [
        listed(
            f"<b>{len(loop.nodes):,}</b> nodes run in <b>{loop.slices}</b> {loop.pieces}",
            loop.nodes,
        )
        for loop in plan.streamed[:LOOPS_LISTED]
    ]
    if len(plan.streamed) > LOOPS_LISTED:
        lines.append(f"<p>and {len(plan.streamed) - LOOPS_LISTED:,} more loops</p>")
    if names := plan.recomputed:
        lines.insert(0, listed(f"<b>{len(names):,}</b> nodes are recomputed", names))
    return "".join(lines) or "<p>Nothing is recomputed or streamed.</p>"


def _chart_data(findings: Findings) -> dict[str, object]:
    plan, trace, kept, chosen = findings.plan, findings.trace, findings.kept, findings.chosen
    words: dict[str, int] = {}

    def word(text: str) -> int:
        return words.setdefault(text, len(words))

    # Tensors that an allocator holds are stacked only to be drawn, and may overshoot the peak.
    tops = [x.offset + x.size for x in trace.tensors if x.offset is not None]
    loops, start = [], 0
    for slices, kernels in groupby(step.slices for step in plan.steps):
        stop = start + len(list(kernels))
        if slices > 1:
            loops.append((start, stop, slices))
        start = stop
    return {
        "uses": USES,
        "kernels": [word(some_names(s.nodes) if s.nodes else "") for s in plan.steps],
        "tensors": [(word(x.name), word(x.type), *x[2:]) for x in trace.tensors],
        "words": list(map(printable, words)),
        "nanoseconds": trace.nanoseconds,
        "backward": trace.backward,
        "summit": findings.peak_kernel,
        "loops": loops,
        "peak": plan.peak_bytes,
        "arena": max([plan.arena_bytes, *tops]),
        "budget": chosen.setting if isinstance(chosen.setting, int) else None,
        "kept": None if kept is trace else {"nanoseconds": kept.nanoseconds, "bytes": levels(kept)},
        "settings": [
            {"label": x.label, "peak": x.peak_bytes, "time": x.extra_time, "chosen": x == chosen}
            for x in findings.alternatives
        ],
    }

"""Sums up `make gpu`: how each group ended, what failed, and each measured peak beside its plan's.

    python sweeps/gpu/report.py FOLDER

For each group, the folder has pytest's NAME.xml and its exit status in NAME.status. The report is
printed, and kept there as report.txt. The exit status is 0 only if every group ran and passed.
"""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

MIB = 2**20
MOST_LISTED = 15  # failures of one group
CUT_OFF = 124, 137  # as `timeout` ends
ENDINGS = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def cases_in(path):
    """A test that was interrupted leaves an entry without a name."""
    cases = ElementTree.parse(path).iter("testcase") if path.exists() else ()
    return [case for case in cases if case.get("name")]


def outcome(case):
    return next((ENDINGS[part.tag] for part in case if part.tag in ENDINGS), "passed")


def failure(case):
    cause = next(part for part in case if ENDINGS.get(part.tag) == "failed").get("message", "")
    first_line = cause.partition("\n")[0]
    return f"  {case.get('classname')}.{case.get('name')}: {first_line[:120]}"


def peaks(case):
    for note in case.iterfind("properties/property[@name='peak']"):
        measured, planned = map(int, note.get("value").split())
        verdict = "OVER" if measured > planned else ""
        yield f"{measured / MIB:10.2f} {planned / MIB:10.2f} {verdict:4} {case.get('name')}"


def report(folder):
    """Returns its lines, and whether all is well."""
    lines, table, passes = [], [], []
    for path in sorted(folder.glob("*.status")):
        status, cases = int(path.read_text()), cases_in(path.with_suffix(".xml"))
        counts = Counter(map(outcome, cases))
        summary = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
        if status in CUT_OFF:
            summary += ", and the rest cut off at its time limit"
        elif status and not counts["failed"]:
            summary += f", but pytest ended with status {status}"
        lines.append(f"{path.stem}: {summary}")
        lines += [failure(case) for case in cases if outcome(case) == "failed"][:MOST_LISTED]
        table += [line for case in cases for line in peaks(case)]
        passes.append(status == 0 and counts["passed"] > 0)
    if table:
        lines += ["", "Peak, MiB:", f"{'measured':>10} {'planned':>10}", *sorted(table)]
    return lines, bool(passes) and all(passes)


if __name__ == "__main__":
    lines, is_well = report(folder := Path(sys.argv[1]))
    (folder / "report.txt").write_text(text := "\n".join(lines) + "\n")
    print(text, end="")
    sys.exit(not is_well)

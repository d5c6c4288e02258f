"""Whether a change keeps the answers and the plans: two commits, on this machine.

    python benchmarks/commits.py OLD [NEW] [--only NETWORK ...]

NEW is the working tree unless it is given. For each network, one training step and one inference
must give outputs with the same bits, and no plan may have a peak or a predicted time more than 1%
worse. The status is 1 otherwise. Gradients may change the order of their sums, so are only noted.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import networks
from workloads_mx import WORKLOADS

ROOT = Path(__file__).parents[1]
NETWORKS = {name: partial(networks.as_symbol, name=name) for name in ("mobilenet_v2", "unet")}
NETWORKS |= WORKLOADS
SETTINGS = ("keep", False), ("auto", False), ("auto", True), ("sublinear", True)  # memory, joint
TOLERANCE = 1.01


def digest(arrays):
    return hashlib.sha256(b"".join(array.asnumpy().tobytes() for array in arrays)).hexdigest()[:12]


def measure_here(name):
    import refold
    from refold import mx
    from refold.report.findings import Findings

    def figures(label, plan):
        nanoseconds = sum(Findings(plan).trace.nanoseconds)
        return {f"{label}: peak": plan.peak_bytes, f"{label}: time": nanoseconds}

    net, shapes = NETWORKS[name](mx)
    requests = {n: "null" if n in shapes else "write" for n in net.list_arguments()}
    found = {}
    for memory, joint in SETTINGS:
        with refold.options(memory=memory):
            found |= figures(memory + ", joint" * joint, net.plan(requests, joint, **shapes))
    executor = net.simple_bind(mx.cpu(), grad_req=requests, **shapes)
    for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = networks.initial(key, array.shape)
    mx.random.seed(0)
    found["training: outputs"] = digest(executor.forward_backward() + executor.aux_arrays)
    found["gradients"] = digest(x for x in executor.grad_arrays if x is not None)
    found["inference: outputs"] = digest(executor.forward())
    return found | figures("inference", executor.plan)


def checked_out(commit, folder):
    """Where its package lies."""
    if commit is None:
        return ROOT / "src"
    archive = subprocess.check_output(
        ["git", "archive", "--end-of-options", commit, "src"], cwd=ROOT
    )
    subprocess.run(
        ["tar", "-x", "-C", (folder := tempfile.mkdtemp(dir=folder))], input=archive, check=True
    )
    return Path(folder) / "src"


def measure(source, name):
    command = [sys.executable, __file__, "--here", name]
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
    )


def compare(name, old, new):
    """Prints a row for each figure, and tells whether all of them hold."""
    holds = True
    for what, before in old.items():
        if isinstance(before, str):
            change = "same" if new[what] == before else "different"
            worse = change == "different" and what != "gradients"
        else:
            change, worse = f"{new[what] / before - 1:+.2%}", new[what] > TOLERANCE * before
        print(
            f"| {name} | {what} | {before} | {new[what]} | {change}{' FAILS' * worse} |", flush=True
        )
        holds &= not worse
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.here:
        return print(json.dumps(measure_here(chosen.here)))
    print("| Network | Figure (bytes, nanoseconds) | Old | New | Change |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        sources = [checked_out(commit, folder) for commit in (chosen.old, chosen.new)]
        held = [compare(name, *[measure(x, name) for x in sources]) for name in chosen.only]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())

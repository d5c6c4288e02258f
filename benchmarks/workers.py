"""`fit` on two contexts and in two processes, beside one context with the same whole batch.

    python benchmarks/workers.py [NETWORK]

Each figure comes from fresh processes on this machine. A time is the best of four steps.
"""

import json
import subprocess
import sys
import time

import networks
import numpy as np

from refold import mx

TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"
WAYS = {
    "one context": ((), "local", 1),
    "two contexts": ((), "local", 2),
    "two processes": ((*TORCHRUN, *LOOPBACK), "dist_sync", 1),
}


def measure_here(name, way):
    _, kind, contexts = WAYS[way]
    store, (net, shapes) = mx.kv.create(kind), networks.as_symbol(mx, name)
    data = np.array_split(networks.initial("data", shapes["data"]), store.num_workers)[store.rank]
    module = mx.mod.Module(net, label_names=None, context=[mx.cpu(i) for i in range(contexts)])
    ends = []
    module.fit(
        mx.io.ResizeIter(mx.io.NDArrayIter(data, batch_size=len(data)), 5),
        eval_metric="loss",
        kvstore=store,
        optimizer_params={"learning_rate": 1e-4, "momentum": 0.9},
        initializer=mx.init.Xavier(),
        num_epoch=1,
        batch_end_callback=lambda _: ends.append(time.perf_counter()),
    )
    if store.rank == 0:
        print(json.dumps([min(np.diff(ends)), module.plan.peak_bytes, module.plan.arena_bytes]))


def main(name="resnet50"):
    first = None
    for way, (launcher, _, _) in WAYS.items():
        command = [sys.executable, *launcher, __file__, name, way]
        seconds, peak, arena = json.loads(subprocess.check_output(command).splitlines()[-1])
        first = first or seconds
        print(
            f"{way:14} {seconds:6.2f} s  {seconds / first:.2f}x  "
            f"planned peak {peak / 2**20:.0f} MiB, arena {arena / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    (measure_here if len(sys.argv) == 3 else main)(*sys.argv[1:])

"""One of several workers, of which the last fails: `doomed.py FOLDER RANK COUNT FATE`.

The script makes the process group itself, and no launcher cleans up after it. A survivor prints
its errors, and stays until its input closes.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from mx.networks import values
from mx.parallel import models

import refold
from refold import mx
from refold.runtime.collectives import Workers

folder, rank, count, fate = Path(sys.argv[1]), *map(int, sys.argv[2:4]), sys.argv[4]
batches, prefix = models.table(576), folder / "model"


def started():
    return models.initialised(mx.mod.Module(models.wide(2)), batches)


def fail_between_buckets():
    sums, usual = iter(range(2)), Workers.begin_sum

    def counted(*args):
        if next(sums, None) is None:
            os.kill(os.getpid(), getattr(signal, fate))
        usual(*args)

    Workers.begin_sum = counted


def end_epoch(epoch, *model):
    mx.callback.do_checkpoint(prefix)(epoch, *model)
    mx.nd.save(folder / f"seen-{rank}", {n: mx.nd.array(x) for n, x in values(module).items()})
    if rank == count - 1:
        fail_between_buckets()


def error_of(action):
    try:
        action()
    except refold.Error as error:
        return str(error)


models.fitted(started(), batches, epochs=1)  # compiles before the others' patience starts
dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=count)
module, store = started(), mx.kv.create("dist_sync")
errors = {
    "fit": error_of(lambda: models.fitted(module, batches, store, epoch_end_callback=end_epoch)),
    "save": error_of(lambda: module.save_checkpoint(prefix, 1)),
    "barrier": error_of(store.barrier),
    "load": error_of(lambda: (module.load_params(f"{prefix}-0001.params"), module.get_params())),
}
print(json.dumps(errors), flush=True)
sys.stdin.read()

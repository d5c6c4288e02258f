"""Runs a benchmark's cases on a machine with many cores: they compile at once, then take turns."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed


def in_turns(measure, cases):
    """Prints what `measure(*case, compiled, turn)` gives for each case, in a process of its own.

    It must wait at the barrier `compiled`, even if it fails, and hold the lock `turn` as it times.
    """
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        results = {pool.submit(measure, *case, *shared): case for case in cases}
        for result in as_completed(results):
            if error := result.exception():
                traceback.print_exception(error)
            print(*results[result], "failed" if error else result.result(), flush=True)

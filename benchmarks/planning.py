"""Measures the planner on synthetic training steps.

python benchmarks/planning.py networks|scale|optimum
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from math import fsum
from pathlib import Path
from random import Random
from statistics import mean

from refold.memory import ALIGNMENT, DoesNotFit, Problem, Schedule, check, fastest, keep, leanest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from memory import networks
from memory.networks import MIB, forward_cost
from memory.optimum import fewest_forward_runs, least_cost
from memory.problems import small_training_step, uniform_chain


def total_cost(problem: Problem) -> float:
    return fsum(task.cost for task in problem.tasks)


def report(setting: str, problem: Problem, planner: Callable[[Problem], Schedule]) -> None:
    started = time.process_time()
    schedule = planner(problem)
    seconds = time.process_time() - started
    check(problem, schedule)
    print(
        f"  {setting:10} {schedule.arena_bytes / MIB:7.0f} MiB"
        f" {schedule.cost / total_cost(problem) - 1:+7.1%} time"
        f" {schedule.arena_bytes / schedule.live_bytes:6.3f} of live {seconds:6.2f} s",
        flush=True,
    )


def report_settings(name: str, problem: Problem, budget: int) -> None:
    print(f"{name}, {len(problem.tasks):,} tasks")
    report("keep", problem, keep)
    report("auto", problem, partial(leanest, extra_cost=0.03 * total_cost(problem)))
    report("sublinear", problem, partial(leanest, extra_cost=forward_cost(problem)))
    report(f"{budget} MiB", problem, partial(fastest, arena_bytes=budget * MIB))


def on_networks() -> None:
    report_settings("ResNet-50", networks.resnet(), 260)
    report_settings("ResNet-152", networks.resnet((3, 8, 36, 3)), 400)
    report_settings("DenseNet-121", networks.densenet(), 120)
    report_settings("Transformer", networks.transformer(), 240)
    report_settings("LSTM", networks.lstm(), 70)
    report_settings("Chain", uniform_chain(1000, MIB), 70)


def on_scale() -> None:
    for blocks, budget in (20, 550), (200, 1750):
        problem = networks.resnet((blocks,) * 4)
        print(f"ResNet-{12 * blocks + 2}, {len(problem.tasks):,} tasks")
        report("auto", problem, partial(leanest, extra_cost=0.03 * total_cost(problem)))
        report(f"{budget} MiB", problem, partial(fastest, arena_bytes=budget * MIB))
    for layers in 5_000, 50_000:
        print(f"Chain, {2 * layers:,} tasks")
        report("keep", uniform_chain(layers, MIB), keep)


def on_optimum() -> None:
    misses, refused = [], 0
    for seed in range(24):
        problem = small_training_step(Random(seed), layers=5 + seed % 3)
        budget = keep(problem).live_bytes - ALIGNMENT
        while optimum := least_cost(problem, budget):
            try:
                misses.append(fastest(problem, budget).cost / optimum - 1)
            except DoesNotFit:
                refused += 1
            budget -= 2 * ALIGNMENT
    print(
        f"random graphs: {sum(miss > 0 for miss in misses)} of {len(misses)} budgets miss the"
        f" optimum, mean {mean(misses):.2%}, worst {max(misses):.1%}; {refused} more are refused"
    )
    for layers, slots in (12, 4), (20, 4), (30, 6), (50, 8), (100, 10):
        cost = fastest(uniform_chain(layers), (slots + 1) * ALIGNMENT).cost
        optimum = fewest_forward_runs(layers, slots) + 2 * layers
        print(f"chain of {layers} in {slots} slots: {cost / optimum - 1:+.1%}")


if __name__ == "__main__":
    os.environ["REFOLD_CACHE"] = ""  # which would remember the search
    suites = {"networks": on_networks, "scale": on_scale, "optimum": on_optimum}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    suites[parser.parse_args().suite]()

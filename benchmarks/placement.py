"""Places MiniMalloc's challenging problems, each of which is known to fit in 1,048,576 bytes.

    python benchmarks/placement.py FOLDER

FOLDER holds CSV files with the columns id, lower, upper and size.
"""

import argparse
import csv
import time
from itertools import combinations
from pathlib import Path
from statistics import mean

from refold.memory.lifetimes import Allocation
from refold.memory.placement import place

CAPACITY = 1_048_576
EFFORT = 500_000  # blocks stacked: these are far harder than the problems that networks pose


def read(path: Path) -> list[Allocation]:
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [Allocation(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]


def assert_disjoint(offsets: dict[Allocation, int]) -> None:
    for (a, at_a), (b, at_b) in combinations(offsets.items(), 2):
        together = a.start < b.stop and b.start < a.stop
        assert not (together and at_a < at_b + b.size and at_b < at_a + a.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.csv"))
    if not paths:
        parser.error("the folder holds no CSV files")
    excesses = []
    for path in paths:
        blocks = read(path)
        started = time.perf_counter()
        offsets = place(blocks, EFFORT)
        seconds = time.perf_counter() - started
        assert_disjoint(offsets)
        excesses.append(max(offsets[block] + block.size for block in blocks) / CAPACITY - 1)
        print(f"{path.stem:12} {len(blocks):4} blocks {excesses[-1]:+7.1%} {seconds:5.1f} s")
    print(f"mean {mean(excesses):+.1%}")


if __name__ == "__main__":
    main()

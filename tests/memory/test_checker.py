"""Plans written by hand and corrupted on purpose."""

from dataclasses import replace

import pytest

from refold import Error
from refold.memory import Address, Buffer, Problem, Repeat, Run, Schedule, Task, check

STATE, A, B, NEW_STATE, EMPTY, RESULT = range(6)
PROBLEM = Problem(
    (Buffer(64, 0), Buffer(64), Buffer(60), Buffer(64, 0), Buffer(0), Buffer(64, 1)),
    (
        Task((), (A, EMPTY), 1),
        Task((A, EMPTY), (B,), 1, scratch=64),
        Task((STATE, B), (NEW_STATE,), 1),
        Task((A, B), (RESULT,), 1, stage=1),
    ),
    pauses=True,
)
LOW, MIDDLE = Address(None, 0), Address(None, 64)
RUNS = (
    Run(0, 0, (), (LOW, LOW), 0),
    Run(1, 0, (LOW, LOW), (MIDDLE,), 128),
    Run(2, 0, (Address(0, 0), MIDDLE), (Address(0, 0),), 0),
    Run(3, 1, (LOW, MIDDLE), (Address(1, 0),), 0),
)
SCHEDULE = Schedule(RUNS, arena_bytes=192, live_bytes=192, cost=4)


def running(*order: int) -> Schedule:
    return replace(SCHEDULE, runs=tuple(RUNS[task] for task in order), cost=len(order))


def with_run(index: int, **changes) -> Schedule:
    runs = (run._replace(**changes) if run.task == index else run for run in RUNS)
    return replace(SCHEDULE, runs=tuple(runs))


def with_task(index: int, **changes) -> Problem:
    tasks = list(PROBLEM.tasks)
    tasks[index] = replace(tasks[index], **changes)
    return replace(PROBLEM, tasks=tuple(tasks))


def test_sound_plans_pass():
    check(PROBLEM, SCHEDULE)
    check(PROBLEM, running(0, 1, 2, 0, 3))
    check(with_task(0, repeat=Repeat.ALWAYS), running(0, 1, 2, 0, 3))


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (with_run(1, writes=(LOW,)), "overlap of buffer 2 with buffer 1"),
        (with_run(1, scratch=64), "overlap of buffer 2 with its scratch"),
        (with_run(1, scratch=0), "overlap of its scratch with buffer 1"),
        (with_run(3, reads=(MIDDLE, MIDDLE)), "dead value, buffer 1 .* never written there"),
        (running(0, 1, 2, 2, 3), "repeats a state update"),
        (running(1, 0, 2, 3), "out of order"),
        (running(0, 1, 3, 2), "before an earlier stage is complete"),
        (running(0, 1, 2, 3, 0), "goes back from stage 1"),
        (with_run(3, stage=0), "before its own stage"),
        (running(0, 1, 2), "task 3 never runs"),
        (with_run(3, writes=(Address(None, 128),)), "result missing"),
        (with_run(1, writes=(Address(5, 0),)), "in home 5"),
        (with_run(1, writes=(Address(0, 0),)), "dead value, buffer 0"),
        (with_run(1, writes=(Address(1, 64),)), "out of the bounds of home 1"),
        (with_run(1, scratch=192), "out of the arena"),
        (with_run(1, scratch=130), "misaligned"),
        (with_run(1, reads=()), "one address for each"),
        (with_run(1, task=9), "does not exist"),
        (replace(SCHEDULE, live_bytes=128), "live_bytes is 128, but 192"),
        (replace(SCHEDULE, cost=3), "cost is 3"),
    ],
)
def test_corrupted_schedules_are_caught(schedule, fault):
    with pytest.raises(Error, match=fault):
        check(PROBLEM, schedule)


@pytest.mark.parametrize(
    ("problem", "schedule", "fault"),
    [
        (with_task(0, repeat=Repeat.NEVER), running(0, 1, 2, 0, 3), "only once"),
        (with_task(2, after=(0,)), running(0, 1, 2, 0, 3), "may not run after task 2"),
        (with_task(0, repeat=Repeat.ALWAYS), SCHEDULE, "first run of a task that must repeat"),
        (with_task(2, scratch=64), SCHEDULE, "dead value, buffer 1 .* run 2 overwrote it"),
    ],
)
def test_broken_rules_are_caught(problem, schedule, fault):
    with pytest.raises(Error, match=fault):
        check(problem, schedule)


def test_working_in_place_is_caught_if_the_old_value_is_read_again():
    first, second, *rest = RUNS
    update = rest[0]._replace(reads=(Address(0, 0), LOW))
    schedule = replace(SCHEDULE, runs=(first, second._replace(writes=(LOW,)), update, rest[1]))
    with pytest.raises(Error, match="dead value, buffer 1"):
        check(with_task(1, overwrites=((B, A),)), schedule)

"""What `keep` does without repeating anything: order, in-place reuse, homes, forced repeats."""

import pytest
from memory import networks
from memory.problems import uniform_chain

from refold import Error
from refold.memory import Address, Buffer, Problem, Repeat, Schedule, Task, check, keep

KIB = 1024


def kept(buffers: list[Buffer], tasks: list[Task], pauses: bool = False) -> Schedule:
    problem = Problem(tuple(buffers), tuple(tasks), pauses)
    schedule = keep(problem)
    check(problem, schedule)
    return schedule


def order(schedule: Schedule) -> list[int]:
    return [run.task for run in schedule.runs]


def update(new: int, old: int, **fields) -> Task:
    return Task((old,), (new,), 1, overwrites=((new, old),), **fields)


def test_nothing_needs_no_arena():
    assert kept([], []) == Schedule((), 0, 0, 0)


def test_branches_are_finished_one_at_a_time():
    buffers = [Buffer(KIB), Buffer(KIB), Buffer(4, home=0), Buffer(4, home=1)]
    tasks = [Task((), (0,), 1), Task((), (1,), 1), Task((0,), (2,), 1), Task((1,), (3,), 1)]
    assert order(kept(buffers, tasks)) == [0, 2, 1, 3]


def test_the_given_order_stands_when_nothing_is_gained():
    schedule = keep(uniform_chain(20))
    assert order(schedule) == list(range(40))


def test_a_pause_is_not_crossed_to_save_memory():
    buffers = [Buffer(KIB), Buffer(KIB), Buffer(4, home=0), Buffer(4, home=1)]
    tasks = [Task((), (0,), 1), Task((), (1,), 1)]
    tasks += [Task((0,), (2,), 1, stage=1), Task((1,), (3,), 1, stage=1)]
    assert kept(buffers, tasks).arena_bytes == KIB
    assert kept(buffers, tasks, pauses=True).arena_bytes == 2 * KIB


def test_only_a_dying_buffer_is_overwritten():
    tasks = [Task((), (0,), 1), update(1, 0)]
    assert kept([Buffer(KIB)] * 2, tasks).arena_bytes == KIB
    assert kept([Buffer(KIB)] * 2, [*tasks, Task((0, 1), (), 1)]).arena_bytes == 2 * KIB


def test_an_input_is_not_overwritten_by_a_temporary():
    schedule = kept([Buffer(KIB, home=0), Buffer(KIB)], [update(1, 0)])
    assert schedule.runs[0].writes == (Address(None, 0),)


def test_a_chain_of_updates_accumulates_in_its_home():
    buffers = [*[Buffer(KIB)] * 50, Buffer(KIB, home=7)]
    schedule = kept(buffers, [Task((), (0,), 1), *(update(n + 1, n) for n in range(50))])
    assert schedule.arena_bytes == 0
    assert {run.writes for run in schedule.runs} == {(Address(7, 0),)}


def test_a_chain_may_start_from_the_input_that_it_replaces():
    buffers = [Buffer(KIB, home=0), Buffer(KIB), Buffer(KIB, home=0)]
    assert kept(buffers, [update(1, 0), update(2, 1)]).arena_bytes == 0


def test_a_chain_stays_out_of_a_home_whose_input_is_needed():
    buffers = [Buffer(KIB, home=0), Buffer(KIB), Buffer(KIB, home=0)]
    step = Task((0, 1), (2,), 1, overwrites=((2, 1),))
    assert kept(buffers, [Task((), (1,), 1), step]).arena_bytes == KIB


def test_a_home_is_untouched_until_the_stage_of_its_result():
    buffers = [Buffer(KIB), Buffer(KIB, home=0)]
    tasks = [Task((), (0,), 1), update(1, 0, stage=1)]
    assert kept(buffers, tasks, pauses=True).arena_bytes == KIB


def test_forced_repeats_serve_the_later_stage():
    tasks = [
        Task((), (0,), 1, repeat=Repeat.ALWAYS),
        Task((0,), (1,), 1, repeat=Repeat.ALWAYS),
        Task((1,), (2,), 1),
        Task((1, 2), (), 1, stage=1),
    ]
    schedule = kept([Buffer(KIB), Buffer(KIB), Buffer(4, home=0)], tasks, pauses=True)
    runs = [(run.task, run.stage) for run in schedule.runs]
    assert runs == [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (3, 1)]


@pytest.mark.parametrize("network", ["resnet", "densenet", "transformer", "lstm"])
def test_networks_are_placed_tightly(network):
    problem = getattr(networks, network)()
    schedule = keep(problem)
    check(problem, schedule)
    assert len(schedule.runs) == len(problem.tasks)
    assert schedule.arena_bytes <= 1.03 * schedule.live_bytes


def test_a_long_chain_needs_no_recursion():
    problem = uniform_chain(5000)
    schedule = keep(problem)
    check(problem, schedule)
    assert schedule.arena_bytes == 5000 * 64


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ([Task((0,), (), 1)], "buffer 0 is read, but has no home"),
        ([Task((0,), (), 1), Task((), (0,), 1)], "task 1 writes buffer 0"),
        ([Task((), (0,), 1), Task((), (0,), 1)], "task 1 writes buffer 0"),
        ([Task((), (), 1, after=(1,)), Task((), (), 1)], "task 0 comes before task 1"),
        ([Task((), (), 1, stage=1), Task((), (), 1)], "after a later stage"),
    ],
)
def test_a_problem_in_no_working_order_is_refused(tasks, cause):
    with pytest.raises(Error, match=cause):
        keep(Problem((Buffer(KIB),), tuple(tasks), pauses=True))

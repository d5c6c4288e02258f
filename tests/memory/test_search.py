"""`leanest` and `fastest`, against optima and on problems shaped like networks."""

import pickle
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from random import Random
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory import networks
from memory.networks import MIB, forward_cost
from memory.optimum import fewest_forward_runs, least_cost
from memory.problems import small_training_step, uniform_chain, with_every_feature

from refold.memory import ALIGNMENT, DoesNotFit, Repeat, check, fastest, keep, leanest
from refold.memory.graph import build_graph
from refold.memory.lifetimes import peak
from refold.memory.order import low_peak_order
from refold.memory.search import Search, without_idle_repeats


def problems(most_tasks: int):
    seeds = st.integers(0, 2**32).map(Random)
    return st.builds(with_every_feature, seeds, st.integers(0, most_tasks))


def examples(count: int):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def refusal(problem) -> DoesNotFit:
    with pytest.raises(DoesNotFit) as caught:
        fastest(problem, 0)
    return caught.value


@examples(400)
@given(problems(40))
def test_keep_is_valid_and_no_worse_than_the_given_order(problem):
    schedule = keep(problem)
    check(problem, schedule)
    assert schedule.live_bytes <= peak(build_graph(problem))


@examples(30)
@given(problems(20), st.sampled_from([0.0, 1.0, 10.0]))
def test_leanest_is_valid_affordable_and_no_larger_than_keep(problem, extra_cost):
    kept, lean = keep(problem), leanest(problem, extra_cost)
    check(problem, lean)
    assert lean.arena_bytes <= kept.arena_bytes
    once = sum(task.cost for task in problem.tasks)
    assert lean.cost <= max(kept.cost, once + extra_cost) + 1e-9


@examples(12)
@given(problems(20))
def test_the_smallest_arena_named_is_accepted(problem):
    if keep(problem).arena_bytes:
        smallest = refusal(problem).smallest_bytes
        schedule = fastest(problem, smallest)
        check(problem, schedule)
        assert schedule.arena_bytes <= smallest


@examples(12)
@given(problems(20), st.floats(0, 1))
def test_without_packing_only_live_bytes_count(problem, share):
    problem = replace(problem, packs=False)
    if most := keep(problem).arena_bytes:
        least = refusal(problem).smallest_bytes
        budget = least + int(share * (most - least))
        schedule = fastest(problem, budget)
        check(problem, schedule)
        assert schedule.arena_bytes == schedule.live_bytes <= budget


def test_without_packing_no_repeat_is_made_that_the_budget_could_spare():
    problem = replace(uniform_chain(40), packs=False)
    for slots in 12, 23, 37:
        assert fastest(problem, slots * ALIGNMENT).live_bytes == slots * ALIGNMENT


def test_small_graphs_are_planned_nearly_optimally():
    misses = []
    for seed in range(8):
        problem = small_training_step(Random(seed), layers=5 + seed % 3)
        for share in 0.85, 0.7:
            budget = int(share * keep(problem).live_bytes)
            if optimum := least_cost(problem, budget):
                with suppress(DoesNotFit):
                    misses.append(fastest(problem, budget).cost / optimum - 1)
    assert len(misses) >= 10
    assert min(misses) >= 0
    assert mean(misses) < 0.02


@pytest.mark.parametrize(("layers", "slots"), [(12, 4), (20, 4), (30, 6)])
def test_chains_come_near_binomial_checkpointing(layers, slots):
    schedule = fastest(uniform_chain(layers), (slots + 1) * ALIGNMENT)
    optimum = fewest_forward_runs(layers, slots) + 2 * layers
    assert optimum <= schedule.cost <= 1.05 * optimum


@pytest.mark.slow
def test_a_thousand_layers_fit_in_seventy_for_one_more_forward_pass():
    problem = uniform_chain(1000)
    schedule = leanest(problem, extra_cost=1000)
    check(problem, schedule)
    assert schedule.arena_bytes <= 70 * ALIGNMENT


def test_resnet_fits_in_a_fifth():
    problem = networks.resnet()
    fractions = []
    schedule = fastest(problem, 260 * MIB, fractions.append)
    check(problem, schedule)
    assert schedule.arena_bytes <= min(260 * MIB, 1.03 * schedule.live_bytes)
    assert schedule.cost < 1.2 * keep(problem).cost
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] <= 1


def test_more_memory_is_never_slower():
    problem = networks.transformer(layers=1)
    low, high = refusal(problem).smallest_bytes, keep(problem).arena_bytes
    costs = [fastest(problem, low + (high - low) * step // 3).cost for step in range(4)]
    assert all(tight >= roomy for tight, roomy in pairwise(costs))
    assert costs[-1] == keep(problem).cost


def test_the_same_problem_gives_the_same_plan():
    first, second = networks.lstm(steps=3), networks.lstm(steps=3)
    assert leanest(first, forward_cost(first)) == leanest(second, forward_cost(second))


def test_a_refusal_names_what_sets_the_floor():
    chain = uniform_chain(4)
    tasks = tuple(replace(task, repeat=Repeat.NEVER) for task in chain.tasks)
    found = pickle.loads(pickle.dumps(refusal(replace(chain, tasks=tasks))))
    assert (found.smallest_bytes, found.task, found.buffers) == (4 * ALIGNMENT, 3, (0, 1, 2, 3))


def test_repeats_that_do_not_lower_the_peak_are_dropped():
    graph = build_graph(uniform_chain(3))
    assert without_idle_repeats([*graph[:3], graph[2], *graph[3:]]) == graph


@pytest.mark.parametrize("seed", range(6))
def test_the_search_keeps_true_account_of_peak_and_cost(seed):
    graph = build_graph(with_every_feature(Random(seed), tasks=30))
    search = Search(graph, low_peak_order(graph), key=f"with every feature {seed}")
    list(search.rounds())
    for plan in search.frontier.plans:
        sequence = search.sequence(plan)
        assert plan.peak == peak(sequence)
        assert plan.cost == pytest.approx(sum(node.cost for node in sequence))

"""Work that is shared with other processes comes back whole, whatever becomes of them."""

import os
import sys

import pytest
from codegen.errands import OURS, dying_abroad, failing, where

from refold.codegen.workers import Workers, call_apart


@pytest.fixture
def items(monkeypatch, tmp_path):
    monkeypatch.setenv(OURS, str(os.getpid()))
    return [(number, tmp_path / "mark") for number in range(40)]


def test_each_item_is_done_once_and_some_elsewhere(items):
    with Workers(1, where.__module__) as workers:
        done = list(workers.map(where, items))
    assert sorted(item for item, _ in done) == items
    assert {pid for _, pid in done} - {os.getpid()}


def test_the_share_of_a_worker_that_dies_is_done_here(items):
    with Workers(1, where.__module__) as workers:
        assert sorted(x for _, x in workers.map(dying_abroad, items)) == list(range(40))


def test_an_error_is_raised_here_wherever_it_first_happened(items):
    with Workers(1, where.__module__) as workers, pytest.raises(ZeroDivisionError):
        list(workers.map(failing, items))


def test_workers_start_only_in_memory_that_is_free(monkeypatch):
    monkeypatch.setattr("refold.codegen.workers.free_memory", lambda: 2.5 * 2**30)
    with Workers(15, where.__module__, bytes_each=2**30) as workers:
        assert len(workers._processes) == 1


@pytest.mark.parametrize("interpreter", ["", "no such program"])
def test_without_an_interpreter_all_is_done_here(interpreter, monkeypatch):
    monkeypatch.setattr(sys, "executable", interpreter)
    with Workers(2, where.__module__) as workers:
        assert dict(workers.map(abs, [-1, -2])) == {-1: 1, -2: 2}


def test_a_call_apart_is_made_here_only_if_its_process_dies(items):
    assert call_apart(where, items[0]) != os.getpid()
    assert call_apart(dying_abroad, items[7]) == 7

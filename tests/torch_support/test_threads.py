"""PyTorch gets as many threads as other processes leave cores. A simulated clock and load replace the real ones."""

import time
from types import SimpleNamespace

import pytest

from edge_rgbd import hardware
from edge_rgbd.torch_support import threads


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, on which `machine.advance_time(load)` lets others use `load` cores for two seconds."""
    state = SimpleNamespace(now=0.0, own=0.0, busy=0.0, threads=8)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.own))
    monkeypatch.setattr(threads, "busy_core_seconds", lambda: state.busy)
    monkeypatch.setattr(threads, "core_count", lambda: 8)
    monkeypatch.setattr(threads.torch, "get_num_threads", lambda: state.threads)
    monkeypatch.setattr(threads.torch, "set_num_threads", lambda count: setattr(state, "threads", count))
    adjust = threads._ThreadCount().adjust

    def advance_time(load):
        own = min(state.threads, 8 - load)
        state.now, state.own, state.busy = state.now + 2, state.own + 2 * own, state.busy + 2 * (own + load)
        adjust()
        return state.threads

    state.advance_time = advance_time
    return state


def test_the_threads_follow_the_load_of_other_processes_down_and_up(machine):
    assert [machine.advance_time(load) for load in (0, 0.1, 0.9, 3, 8, 0)] == [8, 8, 7, 5, 1, 8]


def test_a_lower_number_that_the_program_sets_is_never_exceeded(machine):
    machine.threads = 3
    assert [machine.advance_time(load) for load in (0, 6, 0)] == [3, 2, 3]


def test_omp_num_threads_fixes_the_number(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert machine.advance_time(6) == 8


def test_the_busy_time_includes_this_process():
    before, own = hardware.busy_core_seconds(), time.process_time()
    while time.process_time() < own + 0.2:
        pass
    assert hardware.busy_core_seconds() - before > 0.1

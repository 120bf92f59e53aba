"""The queue in front of the GPU, and the shapes that batches are padded to."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant.engines.cuda.batching import Batcher, on_device_thread
from penchant.engines.cuda.buckets import MOST_PAIRS, Bucket, Buckets
from support.conformance import device_held, wait_until


class Doubler:
    def __init__(self, room=100, any_thread=False):
        self.batches, self.threads = [], set()
        self.batcher = Batcher(self.launch, lambda calls: sum(calls) <= room, any_thread)

    def launch(self, calls):
        self.batches.append(calls)
        self.threads.add(threading.get_ident())
        if 13 in calls:
            raise ArithmeticError("unlucky")
        return [2 * call for call in calls]

    def call_while_busy(self, calls):
        outcomes = []
        with ThreadPoolExecutor(len(calls)) as pool, device_held():
            for call in calls:
                outcomes.append(pool.submit(self.batcher, call))
                wait_until(lambda: self.batcher.waiting == len(outcomes))
        return outcomes


def test_a_lone_call_goes_alone():
    doubler = Doubler()
    assert [doubler.batcher(call) for call in (1, 2, 3)] == [2, 4, 6]
    assert doubler.batches == [[1], [2], [3]]


def test_a_caller_that_may_launch_does_so_while_the_device_is_idle():
    doubler = Doubler(room=500, any_thread=True)
    wait_until(lambda: doubler.batcher(1) == 2 and threading.get_ident() in doubler.threads)
    calls = range(100, 700)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(doubler.batcher, calls)) == [2 * call for call in calls]


@pytest.mark.parametrize("any_thread", [False, True])
def test_waiting_calls_share_launches_in_their_order_as_far_as_they_fit(any_thread):
    doubler = Doubler(10, any_thread)
    calls = [1, 2, 3, 5, 50, 4, 6]
    assert [outcome.result() for outcome in doubler.call_while_busy(calls)] == [2 * call for call in calls]
    assert doubler.batches == [[1, 2, 3], [5], [50], [4, 6]]


def test_a_failure_reaches_its_whole_batch_and_no_other():
    doubler = Doubler(room=15)
    *failed, spared = doubler.call_while_busy([1, 13, 7])
    assert [type(outcome.exception()) for outcome in failed] == [ArithmeticError] * 2
    assert spared.result() == 14


def test_too_few_answers_fail_the_call_instead_of_hanging_it():
    with pytest.raises(ValueError, match="shorter"):
        Batcher(lambda calls: [], lambda calls: True)(1)


def test_every_model_launches_from_the_same_thread_under_any_load():
    doublers = [Doubler(room=500), Doubler(room=2000)]
    calls = range(100, 700)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda call: doublers[call % 2].batcher(call), calls)) == [2 * n for n in calls]
    assert doublers[0].threads == doublers[1].threads == {on_device_thread(threading.get_ident)}


def test_device_memory_is_freed_on_the_device_thread():
    freed_on = []

    class Launcher:
        def __call__(self, calls):
            return calls

        def __del__(self):
            freed_on.append(threading.get_ident())

    batcher = Batcher(Launcher(), bool)
    assert batcher(1) == 1
    on_device_thread(gc.collect)  # the launch has surely returned
    del batcher
    assert [on_device_thread(threading.get_ident)] == freed_on


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10_000), st.floats(0, 1), st.floats(0, 1))
def test_any_call_within_the_tile_has_a_bucket(longest, share_of_steps, share_of_tile):
    buckets, steps = Buckets(longest), round(longest * share_of_steps)
    candidates = max(1, round(buckets.most_candidates(steps) * share_of_tile))
    shape = buckets.holding(1, steps, candidates)
    assert shape.B == 1
    assert steps <= shape.T <= max(4 * steps, 63)
    assert candidates <= shape.C
    assert len(buckets.shapes) <= 36
    assert all(at.B * at.T * at.C <= MOST_PAIRS for at in buckets.shapes)


def test_the_reference_workload_is_hardly_padded():
    buckets = Buckets(100)
    assert buckets.holding(1, 100, 500) == Bucket(1, 100, 512)
    assert buckets.holding(3, 20, 10) == Bucket(4, 25, 32)
    assert buckets.holding(16, 100, 500) is None

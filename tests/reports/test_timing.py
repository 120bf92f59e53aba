import os

import numpy as np
import pytest

from penchant.reports.timing import Disagreement, interleave, pinned, usable_cores


def test_contenders_take_turns_and_go_round_the_inputs():
    calls = []
    contenders = {name: lambda given, name=name: calls.append(name + given) or given for name in "ab"}
    timings = interleave(contenders, "123", seconds=0, least_rounds=4)
    assert calls == ["a3", "b3", "a1", "b1", "b2", "a2", "a3", "b3", "b1", "a1"]
    assert timings["b"].results == list("1231")
    assert len(timings["b"].seconds) == 4


@pytest.mark.parametrize("wrong", [[0.5, 0.5001], [0.5, np.nan], [0.5]])
def test_contenders_that_disagree_are_not_timed(wrong):
    with pytest.raises(Disagreement, match="wrong"):
        interleave({"right": lambda _: [0.5, 0.5], "wrong": lambda _: wrong}, [0], 0, same_scores=True)


def test_pinning_is_undone():
    before = usable_cores()
    with pinned():
        assert os.sched_getaffinity(0) == {before[-1]}
    assert usable_cores() == before

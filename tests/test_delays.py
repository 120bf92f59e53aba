import numpy as np
import pytest

from penchant.records.delays import Delays
from penchant.records.feedback import DAY


def test_the_delays_of_a_growing_log_are_not_taken_for_shorter_than_they_are():
    random = np.random.default_rng(0)
    delays, ages = random.exponential(DAY, 20_000), random.triangular(0, 0, 6 * DAY, 20_000)
    seen = delays <= ages
    assert (delays[seen] <= DAY).mean() > 0.75
    shares = Delays.fit(delays[seen], ages[seen]).arrived_share([DAY / 2, DAY, 3 * DAY, 9 * DAY])
    assert shares == pytest.approx([0.39, 0.63, 0.95, 1], abs=0.03)


def test_with_few_outcomes_or_none_old_showings_have_had_them_all():
    assert Delays.fit(np.array([]), np.array([])).arrived_share([0, DAY]).tolist() == [1, 1]
    assert Delays.fit(np.array([9, 9]), np.array([9, DAY])).arrived_share([8, 9]).tolist() == [0, 1]

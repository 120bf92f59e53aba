"""What each user of a test was shown and did, in each arm. Arrays are [U] by user, or [P] by page."""

import numpy as np

from penchant.files.database import Database
from penchant.records.feedback import DAY
from penchant.reports.results.statistics import Sample, fits_share
from penchant.reports.results.tallies import VALUE


class ArmUsers:
    def __init__(self, db: Database, test: str, arms: list[str]) -> None:
        self._db = db
        db.execute(
            f"""CREATE OR REPLACE TABLE tested AS
            SELECT row_number() OVER () - 1 AS place, page, shown, list_position($2, arm) - 1 AS arm,
                dense_rank() OVER (ORDER BY user_id) - 1 AS user,
                dense_rank() OVER (ORDER BY timestamp // {DAY}) - 1 AS day
            FROM sums WHERE test = $1 AND list_contains($2, arm)""",
            [test, arms],
        )
        columns = db.execute("SELECT arm, user, day, shown FROM tested ORDER BY place").fetchnumpy()
        places, self._users, self._days, self._shown = columns.values()
        self._pages = {arm: places == place for place, arm in enumerate(arms)}
        whole = np.bincount(self._users, self._shown)
        self._parts = {arm: self._by_user(arm, self._shown) / whole for arm in arms}  # of each user's items
        self._in_one_arm = np.any([parts == 1 for parts in self._parts.values()], 0)
        self.left_out = int(np.count_nonzero(~self._in_one_arm))

    def size(self, arm: str) -> float:
        """Its users, with a part of each who saw another arm too."""
        return float(self._parts[arm].sum())

    def sample(self, arm: str, outcome: str) -> Sample:
        """Of the users who saw no other arm."""
        return self._sample(arm, outcome, self._amounts(outcome), self._in_one_arm)

    def cross_check(self, pair: tuple[str, str], outcome: str) -> tuple[Sample, Sample]:
        """Two arms' samples again, without the two things that could favour one of equals.

        One is more of its traffic on good days, so each day is brought to the same rate. The other is leaving
        out those who saw both, who are often the keenest: that takes more from the smaller of uneven arms.
        """
        arm, baseline = pair
        counted = self._in_one_arm | (not fits_share(self.size(arm), self.size(baseline), 0.5))
        pages = counted[self._users] & (self._pages[arm] | self._pages[baseline])
        amounts = self._amounts(outcome)
        got, shown = (np.bincount(self._days, column * pages) for column in (amounts, self._shown))
        excess = got / np.maximum(shown, 1) - got.sum() / shown.sum()
        level = amounts - self._shown * excess[self._days]
        return self._sample(arm, outcome, level, counted), self._sample(baseline, outcome, level, counted)

    def _amounts(self, outcome: str) -> np.ndarray:
        rows = "SELECT place, amount FROM tested JOIN outcomes USING (page) WHERE outcome = $1"
        places, amounts = self._db.execute(rows, [outcome]).fetchnumpy().values()
        return np.bincount(places, amounts, len(self._shown))

    def _sample(self, arm: str, outcome: str, amounts: np.ndarray, counted: np.ndarray) -> Sample:
        sizes = self._parts[arm] if outcome == VALUE else self._by_user(arm, self._shown)
        own = counted & (sizes > 0)
        return Sample(sizes[own], self._by_user(arm, amounts)[own])

    def _by_user(self, arm: str, amounts: np.ndarray) -> np.ndarray:
        return np.bincount(self._users, amounts * self._pages[arm])

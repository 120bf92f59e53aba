"""One row of a table from the same figures under several seeds."""

from collections.abc import Collection, Sequence

import numpy as np

from penchant.reporting.report import Row
from penchant_train.evaluation.metrics import Figures

NOTE = "Means over the seeds; sd is the standard deviation between them."


def averaged(runs: Sequence[Figures], spread: Collection[str] = ()) -> Row:
    """The mean of each figure, and beside those in `spread`, their standard deviation."""
    row: Row = {}
    for name in runs[0]:
        values = [figures[name] for figures in runs]
        row[name] = float(np.mean(values))
        if name in spread and len(runs) > 1:
            row[f"{name} sd"] = round(float(np.std(values, ddof=1)), 4)
    return row

"""`penchant bench retraining`, on a small log."""

import re

import pytest

from support.impression_logs import pages, write_log


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_judges_warm_starts_and_reports_each_verdict(penchant, tmp_path):
    write_log(tmp_path / "log.csv", pages(0, 1600))
    write_log(tmp_path / "later.csv", pages(1600, 1800))
    done = penchant("bench retraining --events log.csv --test later.csv --context device --retrainings 1")
    assert done.code == 0, done.err
    assert float(re.search(r"warm, on the whole log\W+(0\.\d+)", done.out)[1]) > 0.7
    assert re.findall(r"passed|held", done.out) == ["passed"] * 5 + ["held"] * 3

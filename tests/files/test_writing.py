"""A dump reads back exactly, in every format."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from penchant.errors import StoreUnavailable, UserError
from penchant.files import StoreLog, connect, read_events, write_dump
from penchant.records.history import Event
from penchant.records.names import behavior_name

AWKWARD = [
    "007",
    "17850.0",
    "1E+11",
    "NULL",
    "NA",
    " ",
    " a ",
    "a,b",
    '"',
    "\\",
    "\t",
    "\r\n",
    "\r",
    "\n",
    "[1]",
]
IDS = st.sampled_from(AWKWARD) | st.text(
    st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=32
)
TIMES = st.integers(-62_135_596_800_000, 253_402_300_799_999)  # the years 1 to 9999
EVENTS = st.lists(
    st.builds(Event, IDS, TIMES, IDS, IDS.map(behavior_name) | st.just(""), st.none(), st.none()), max_size=30
)
SUFFIXES = [".csv", ".tsv.gz", ".csv.zst", ".jsonl", ".jsonl.gz", ".parquet"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(events=EVENTS)
@example(events=[])
@example(events=[Event(text, time, text, behavior_name(text)) for time, text in enumerate(AWKWARD)])
@example(events=[Event("\r\n", 20_240_314_000, "17850.0")])
def test_a_dump_reads_back_exactly(tmp_path_factory, suffix, events):
    path = tmp_path_factory.mktemp("dump") / f"events{suffix}"
    batches, events = [events[:2], [], events[1:]], sorted(set(events))  # a scan may repeat an event
    assert write_dump(path, StoreLog(batches)).events == len(events)
    with connect() as db:
        table = read_events(db, path)
        rows = db.execute(f"SELECT user_id, timestamp, item_id, behavior FROM {table.name}").fetchall()
        assert [Event(*row) for row in rows] == events


def test_a_failed_dump_leaves_the_old_file_alone(tmp_path):
    def batches():
        yield [Event("u", 1, "a")]
        raise StoreUnavailable("gone")

    path = tmp_path / "events.csv"
    path.write_text("old")
    with pytest.raises(StoreUnavailable):
        write_dump(path, StoreLog(batches()))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("name", "message"), [("events.xlsx", "End it in .csv"), ("no/events.csv", "folder")]
)
def test_a_bad_target_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        write_dump(tmp_path / name, StoreLog([]))

"""Every usual spelling of a time is the same instant, and an unclear one is refused."""

import json
import random
from datetime import UTC, datetime

import pytest

from penchant.errors import UserError
from penchant.files import Layout, connect, read_events
from penchant.http.schemas import PostedEvent

EVENING = int(datetime(2024, 3, 14, 18, 30, 5, tzinfo=UTC).timestamp()) * 1000
MINUTE = EVENING - 5000
MIDNIGHT = EVENING - EVENING % 86_400_000
SPELLINGS = {
    "2024-03-14T18:30:05Z": EVENING,
    "2024-03-14 18:30:05": EVENING,
    "2024-03-14T18:30:05.123456789": EVENING + 123,
    "2024-03-14 18:30:05,25": EVENING + 250,
    "2024-03-15T00:00:05+05:30": EVENING,
    "2024-03-14T13:30:05-0500": EVENING,
    "2024-03-14 19:30:05+01": EVENING,
    "2024-03-14 19:30:05 +0100": EVENING,
    "2024-03-14 18:30:05 UTC": EVENING,
    "2024-03-14 19:30:05 Europe/Berlin": EVENING,
    "2024-03-14 19:30 Europe/Berlin": MINUTE,
    "2024-03-14T18:30": MINUTE,
    "2024-03-14": MIDNIGHT,
    "20240314T183005Z": EVENING,
    "2024/3/14 6:30:05 PM": EVENING,
    "2024.03.14": MIDNIGHT,
    "14.03.2024 18:30": MINUTE,
    "14/03/2024 12:00 AM": MIDNIGHT,
    "14-Mar-24": MIDNIGHT,
    "14 March 2024": MIDNIGHT,
    "March 14th, 2024 at 6:30\u202fp.m.": MINUTE,
    "Thu, 14 Mar 2024 18:30:05 GMT": EVENING,
    "Thu Mar 14 18:30:05 +0000 2024": EVENING,
    "Thu Mar 14 2024 19:30:05 GMT+0100 (Central European Standard Time)": EVENING,
    "14/Mar/2024:11:30:05 -0700": EVENING,
    "1710441005": EVENING,
    "1710441005.0": EVENING,
    "1710441005.123": EVENING + 123,
    "1.710441005E9": EVENING,
    "1710441005.1229999": EVENING + 123,
    "1710441005.1239": EVENING + 123,
    "2024-03-14T18:30:05.1239Z": EVENING + 123,
    "2024-03-14T19:30:05.1239+01:00": EVENING + 123,
    "1710441005123.9": EVENING + 123,
    "1710441005123": EVENING + 123,
    "1710441005123456": EVENING + 123,
    "1710441005123456789": EVENING + 123,
    "2024-03-14T19:30:05+01:00[Europe/Paris]": EVENING,
    "2024-03-14T18:30:05Z[UTC]": EVENING,
    "2024-03-14 14:30:05 -0400 EDT": EVENING,
    "2024-03-14 18:30:05.25 +0000 UTC": EVENING + 250,
    "2024-03-15 00:00:05 +0530 +0530": EVENING,
    "2024-03-14 19:30:05+01:00 Europe/Berlin": EVENING,
}


@pytest.fixture
def times(tmp_path):
    def times(texts, date_order=None):
        path = tmp_path / "log.csv"
        path.write_text("user_id,item_id,timestamp\n" + "".join(f'u,a,"{text}"\n' for text in texts), "utf-8")
        table = read_events(db, path, Layout(date_order=date_order))
        return [time for (time,) in db.execute(f"SELECT timestamp FROM {table.name}").fetchall()]

    with connect() as db:
        yield times


def test_spellings_may_share_a_column(times):
    assert dict(zip(SPELLINGS, times(SPELLINGS), strict=True)) == SPELLINGS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20240314", MIDNIGHT),
        ("20240314.0", MIDNIGHT),
        ("2024031418", MINUTE - 30 * 60_000),
        ("20240314183005250", EVENING + 250),
        ("202403141830", MINUTE),
        ("20240314183005", EVENING),
        ("45365.770891", EVENING),
    ],
)
def test_a_column_of_dates_in_digits_is_not_epoch_time(times, text, expected):
    assert times([text]) == [expected]


@pytest.mark.parametrize(
    ("texts", "order", "dates"),
    [
        (["240314", "240401"], "ymd", ["2024-03-14", "2024-04-01"]),
        (["202403", "202404"], "ymd", ["2024-03-01", "2024-04-01"]),
        (["14102100", "14102123"], "ymd", ["2014-10-21", "2014-10-21 23:00"]),
        (["14032024", "1042024"], "dmy", ["2024-03-14", "2024-04-01"]),
        (["031424", "040124"], "mdy", ["2024-03-14", "2024-04-01"]),
    ],
)
def test_other_dates_in_digits_need_their_order(times, texts, order, dates):
    with pytest.raises(UserError, match=f"'{texts[0]}'.*--date-order {order}"):
        times(texts)
    assert times(texts, order) == times(dates)


@pytest.mark.parametrize("positions", [[0, -100, 45365], range(99_000, 131_000, 7), range(0, 10**9, 10**7)])
def test_positions_are_times(times, positions):
    assert times(positions) == [1000 * position for position in positions]


@pytest.mark.parametrize(
    ("others", "stray"),
    [
        *((["14/03/2024 07:01"] * 2, cell) for cell in ("152", "20240314", "0001-01-01", "9999-12-31")),
        *((["1710441005"] * 2, cell) for cell in ("0", "-1", "171044100", "17104410050")),
        (["20240314", "20240315"], "20240231"),
    ],
)
def test_a_time_that_makes_no_sense_in_its_column_is_shown(times, others, stray):
    with pytest.raises(UserError, match=f"the timestamp '{stray}'"):
        times([*others, stray])


def test_a_posted_time_is_the_same_as_in_a_file(times):
    def posted(value):
        body = json.dumps({"user_id": "u", "item_id": "a", "timestamp": value})
        return PostedEvent.model_validate_json(body).timestamp

    draw = random.Random(0).randrange
    numbers = [draw(10**digits) for digits in range(1, 19) for _ in range(10)]
    numbers += [float(f"{draw(-(10**9), 2 * 10**9)}.{draw(10**7):07}") for _ in range(200)]
    numbers += [EVENING + 0.5, EVENING + 1.5, 10**11 - 1, 10**11, 10**14, 10**17, EVENING * 10**6 - 1]
    numbers += [10**digits for digits in range(8, 12)] + list(range(2 * 10**8, 22 * 10**8, 10**8))  # no gaps
    texts = list(map(str, numbers))
    assert list(map(posted, numbers)) == list(map(posted, texts)) == times(texts)
    for text in (
        "20240314",
        "2024031418",
        "202403141830",
        "20240314183005",
        "2024-03-14T18:30:05.9999+01:00",
    ):
        assert [posted(text)] == times([text])


@pytest.mark.parametrize("kind", ["TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP_NS"])
def test_a_typed_time_is_cut_off_like_a_spelled_one(tmp_path, kind):
    row = f"SELECT 'u' user_id, 'a' item_id, '2024-03-14 18:30:05.1239'::{kind} AS timestamp"
    with connect() as db:
        db.execute(f"COPY ({row}) TO '{tmp_path}/log.parquet'")
        table = read_events(db, tmp_path / "log.parquet")
        assert db.execute(f"SELECT timestamp FROM {table.name}").fetchall() == [(EVENING + 123,)]


def test_one_clear_date_settles_the_order_of_all(times):
    days_before = [MIDNIGHT - 13 * 86_400_000, MIDNIGHT]
    assert times(["01/03/2024", "14/03/2024"]) == times(["3/1/24", "3/14/24"]) == days_before


@pytest.mark.parametrize(("text", "order"), [("01/03/2024", "dmy"), ("3-1-2024", "mdy"), ("24-03-01", "ymd")])
def test_an_ambiguous_date_needs_the_flag(times, text, order):
    with pytest.raises(UserError, match=f"'{text}' is ambiguous.*--date-order {order}"):
        times([text])
    assert times([text], order) == times(["2024-03-01"])


def test_dates_in_two_orders_are_refused(times):
    with pytest.raises(UserError, match="'03/14/2024' is not day first, and '14/03/2024' is not month first"):
        times(["03/14/2024", "14/03/2024"])
    with pytest.raises(UserError, match="'03/14/2024' cannot be read with --date-order dmy"):
        times(["03/14/2024"], "dmy")


@pytest.mark.parametrize(
    "text",
    [
        "yesterday",
        "infinity",
        "18:30",
        "2024-02-30",
        "0000-00-00 00:00:00",
        "14/03/2024 25:00",
        "2024-03-14 18:30:05 CST",
        "2024-03-14 18:30:05 Mars/Olympus",
        "1.71044E+12",
        "0x10",
        "9" * 19,
    ],
)
def test_an_unreadable_time_is_shown(times, text):
    with pytest.raises(UserError, match="cannot be read") as error:
        times(["1710441005", text])
    assert repr(text) in str(error.value)

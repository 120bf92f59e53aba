"""A dump holds all that a store knows, and the dumps of every release open whole."""

import csv
import random
from dataclasses import replace
from pathlib import Path

import pytest

from penchant.errors import UserError
from penchant.files import Layout, connect, read_log, write_dump
from penchant.files.dumps.catalogue import write_catalogue
from penchant.records.feedback import DAY, MINUTE, FeedbackRule
from penchant.records.history import Event, Impression
from penchant_train.data.loading import Sources, load_dataset
from support.commands import penchant  # noqa: F401
from support.logs import records_of, store_log

STORED = Path(__file__).parents[1] / "stored"
T = 1_700_000_000_000
RULE = FeedbackRule(("view",), 10, 2)


def rows_of(path, *columns):
    with path.open(newline="") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


def tangled_store(seed):
    """Few users, items and times, so that pages repeat and overlap, under names that a dump uses itself."""
    pick = random.Random(seed).choice
    times, texts = [T, T + 1000, T + 5 * MINUTE, T + DAY], [None, " r", "=1", "NULL"]
    pages = []
    for _ in range(60):
        items = [pick("abc") for _ in range(3)]
        pages.append(
            Impression(
                pick("uv"),
                pick(times),
                items,
                pick([None, [4, None, 0]]),
                pick([None, [0.5, 1e-7, 1 / 3]]),
                pick([None, {"arm": "x", "bid": "2"}, {"=sum": "y", "label": "z"}]),
                *(pick(texts), pick(texts), pick([None, 3]), pick([None, 0.1])),
                test=pick(texts),
                arm=pick(texts),
                predicts=pick([None, "buy"]),
                goals=pick([None, {"buy": [0.1, 0.2, 1e-9]}]),
                features=pick(
                    [None, {"score": ["1", None, "x"], "bid": ["7", "8", "9"], "@": ["a", "b", None]}]
                ),
                explored=pick([None, {items[0]: 0.25}]),
            )
        )
    events = {
        (pick("uvw"), pick(times) + pick([-1500, 0, 700]), pick("abcd"), pick(["view", "buy", "", "dislike"]))
        for _ in range(80)
    }
    return [Event(*event, pick(texts), pick([None, -2.5, 1e21])) for event in sorted(events)], pages


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate([".csv", ".parquet", ".jsonl", ".tsv.gz"])))
def test_a_dump_of_a_restored_dump_is_the_same(tmp_path, seed, suffix):
    events, pages = tangled_store(seed)
    for name in ("first.csv", f"backup{suffix}"):
        write_dump(tmp_path / name, store_log(events, pages, rule=RULE))
    restored_events, restored_pages, rule = records_of(tmp_path / f"backup{suffix}")
    assert (restored_events, rule) == (events, RULE)
    write_dump(tmp_path / "second.csv", store_log(restored_events, restored_pages[::-1], rule=rule))
    assert (tmp_path / "second.csv").read_text() == (tmp_path / "first.csv").read_text()


def test_every_field_of_a_page_comes_back_and_is_read_under_its_own_name(tmp_path):
    page = Impression(
        "u", T, ("a", "b"), (3, 4), (0.5, 0.25), {"arm": "left", "bid": "high"}, "r", "m", 2, 0.5
    )
    page = page._replace(test="t", arm="m", predicts="click", goals={"buy": [0.1, 0.2]}, explored={"b": 0.3})
    page = page._replace(features={"bid": ("7", None), "score": ("1", "2")})
    write_dump(path := tmp_path / "dump.csv", store_log([], [page]))
    assert records_of(path)[1] == [page]
    with connect() as db:
        read_log(db, path, Layout(), context=["arm"], per_item=["score:numeric", "bid"])
        rows = db.execute("SELECT arm, score, bid FROM shown ORDER BY item_id").fetchall()
    assert rows == [("left", "1", "7"), ("left", "2", None)]


def test_pages_with_a_thousand_context_names_are_dumped(tmp_path):
    pages = [
        Impression("u", T + at, ("a",), context={"device": "phone"} | {f"n{at}_{n}": "x" for n in range(255)})
        for at in range(5)
    ]
    write_dump(path := tmp_path / "dump.csv", store_log([], pages))
    assert rows_of(path, "device") == [("phone",)] * 5
    assert records_of(path)[1] == pages
    with connect() as db:
        read_log(db, path, Layout(), context=["n4_200"])
        assert db.execute("SELECT count(n4_200), max(n4_200) FROM shown").fetchall() == [(1, "x")]


def test_each_behaviour_is_its_own_outcome_on_its_own_showing(tmp_path):
    pages = [
        Impression("u", T, ["a", "b", "c"], request_id="old"),
        Impression("u", T + 3000, ["a", "b", "c"], request_id="old"),  # sent again
        Impression("u", T + MINUTE, ["a", "d"], request_id="new"),
    ]
    events = [
        Event("u", T + 2 * MINUTE, "a", "click", "old"),
        Event("u", T + 2 * DAY, "a", "buy", value=9.5),
        Event("u", T + 5000, "b", "dislike"),
        Event("u", T + MINUTE - 900, "d", "click"),
    ]
    write_dump(path := tmp_path / "dump.csv", store_log(events, pages))
    assert rows_of(path, "item_id", "behavior", "label", "request_id", "delay_ms", "value") == [
        ("a", "click", "1", "old", "120000", ""),
        ("b", "", "0", "old", "", ""),
        ("c", "", "0", "old", "", ""),
        ("b", "dislike", "", "", "5000", ""),
        ("a", "", "0", "new", "", ""),
        ("d", "click", "1", "new", "-900", ""),
        ("a", "buy", "", "", str(2 * DAY), "9.5"),
    ]


@pytest.mark.parametrize("behaviors", [("view", "cart"), ("impression", "view")])
def test_no_name_of_a_behaviour_stops_a_dump_or_its_restoring(tmp_path, behaviors):
    events = [Event("u", T + at, "a", name) for at, name in enumerate(behaviors)]
    write_dump(tmp_path / "dump.parquet", store_log(events))
    assert records_of(tmp_path / "dump.parquet") == (events, [], FeedbackRule())


RELEASED_EVENTS = [
    Event("007", T + 5, "i1"),
    Event("u1", T + 4000, "i2", "click"),
    Event("u1", T + MINUTE, "i2", "buy"),
    Event("u2", T + 50 * MINUTE, "i1", "click"),
]
RELEASED_CONTEXT = {"arm": "left", "value": "high", "model": "x1", "device": "phone"}
RELEASED_PAGES = [
    Impression("u1", T, ("i1", "i2"), None, (0.25, 0.5), RELEASED_CONTEXT, "r1", "a", 3, 0.5),
    Impression("u2", T, ("i1",), (4,)),
]


def test_released_dumps_open_whole():
    assert records_of(STORED / "format-1" / "dump.csv") == (RELEASED_EVENTS, [], FeedbackRule())
    wide = FeedbackRule(attribution_minutes=50)  # or its late click would lose its showing
    assert records_of(STORED / "format-2" / "dump.csv") == (RELEASED_EVENTS, RELEASED_PAGES, wide)


def test_a_released_dump_is_read_beside_a_new_one_that_overlaps_it(tmp_path):
    later = Impression("u3", T, ("i1",), context={"arm": "right"}, arm="b")
    write_dump(path := tmp_path / "new.parquet", store_log([], [*RELEASED_PAGES, later], rule=RULE))
    assert records_of([STORED / "format-2" / "dump.csv", path]) == (
        RELEASED_EVENTS,
        [*RELEASED_PAGES, later],
        RULE,
    )


def test_a_dump_from_a_newer_release_is_refused(tmp_path):
    write_dump(path := tmp_path / "dump.csv", store_log([], RELEASED_PAGES))
    path.write_text(path.read_text().replace('version"":2', 'version"":3'))
    with pytest.raises(UserError, match="version 3, from a newer Penchant"):
        records_of(path)


def test_training_reads_the_catalogue_of_a_store_that_has_none(tmp_path):
    write_dump(tmp_path / "log.parquet", store_log(RELEASED_EVENTS))
    write_catalogue(tmp_path / "items.jsonl", [])
    dataset = load_dataset(Sources(tmp_path / "log.parquet", tmp_path / "items.jsonl"))
    assert list(dataset.items.vocabulary.ids) == ["i1", "i2"]


def test_the_commands_carry_the_rule_the_features_and_the_values(penchant, store_url, tmp_path):  # noqa: F811
    (tmp_path / "log.csv").write_text(
        "user_id,item_id,timestamp,behavior,bm25,query,revenue\n"
        f'u,a,{T},shown,7.1,q1,\nu,b,{T},shown,,q1,\nu,b,{T + 9},view,,q1,\nu,b,{T + DAY},buy,,,"$1,200.50"\n'
    )
    flags = "--shown shown --column request_id=query --column value=revenue --candidate-feature bm25"
    store = f"--store {store_url}"
    assert penchant(f"ingest log.csv {flags} --clicks view --goal-days 2 {store}").code == 0
    assert penchant(f"dump --out first.csv {store}").code == 0
    assert penchant(f"ingest first.csv --namespace copy {store}").code == 0
    assert penchant(f"dump --out second.csv --namespace copy {store}").code == 0
    assert (tmp_path / "second.csv").read_text() == (tmp_path / "first.csv").read_text()
    assert records_of(tmp_path / "second.csv") == (
        [Event("u", T + 9, "b", "view", "q1"), Event("u", T + DAY, "b", "buy", None, 1200.5)],
        [Impression("u", T, ("a", "b"), (None, None), request_id="q1", features={"bm25": ("7.1", None)})],
        replace(RULE, attribution_minutes=30),
    )

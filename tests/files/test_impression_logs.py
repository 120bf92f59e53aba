"""Impression logs as people have them. Training must see the clicks that a store would dump."""

import csv
import json

import pytest

from penchant.errors import UserError
from penchant.files import Layout, connect, credit_events, read_items, read_log, read_users, write_dump
from penchant.records.history import Event
from support.logs import records_of, store_log

T = 1_700_000_000
HEADER = "user_id,item_id,timestamp"


@pytest.fixture
def save(tmp_path):
    def save(content, name="log.csv"):
        if isinstance(content, list):
            content, name = "".join(json.dumps(record) + "\n" for record in content), "log.jsonl"
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


@pytest.fixture
def showings(tmp_path):
    """Each as `item@position`, with a `*` if it was clicked."""

    def showings(paths, context=(), **layout):
        with connect() as db:
            log = read_log(db, paths, Layout(**layout), context=context)
            credit_events(db, log, log.rule({}), print)
            clicked = '"showing id" IN (SELECT "showing id" FROM credited WHERE "is click")'
            rows = db.execute(f'SELECT item_id, "page place", {clicked} FROM shown').fetchall()
        trained = sorted(f"{item}@{'' if at is None else at}{'*' * bool(hit)}" for item, at, hit in rows)
        events, pages, rule = records_of(paths, context, **layout)
        write_dump(tmp_path / "dump.csv", store_log(events, pages, rule=rule))
        with (tmp_path / "dump.csv").open() as file:
            dumped = [row for row in csv.DictReader(file) if row.get("label")]
        assert trained == sorted(
            f"{row['item_id']}@{row['position']}{'*' * int(row['label'])}" for row in dumped
        )
        return " ".join(trained)

    return showings


@pytest.mark.parametrize("request_id", ["", "r"])
def test_one_item_in_several_widgets_keeps_each_label(save, showings, request_id):
    rows = [
        ("a", 1, 3, "top"),
        ("a", 0, 0, "side"),
        ("a", 0, 0, "side"),
        ("b", 1, 1, "top"),
        ("b", 1, 2, "top"),
    ]
    rows += [("c", 0, 5, "side"), ("c", 1, 5, "top")]
    lines = "".join(f"u,{item},{T},{label},{at},{widget},{request_id}\n" for item, label, at, widget in rows)
    path = save(f"{HEADER},label,position,widget,request_id\n{lines}")
    assert showings(path, ["widget"]) == "a@0 a@3* b@1* b@2* c@5 c@5*"


def test_a_page_that_is_sent_again_counts_once_at_its_first_time(save, showings):
    path = save(f"{HEADER},label,requestId\nu,a,{T},0,r\nu,b,{T},0,r\nu,a,{T + 5},1,r\nu,b,{T + 5},0,r\n")
    assert showings(path) == "a@* b@"
    assert [page.timestamp for page in records_of(path)[1]] == [T * 1000]


def test_a_file_without_labels_holds_events_beside_one_with_them(save, showings):
    shown = save(f"{HEADER},clicked\nu,a,{T},0\nu,b,{T},1\n")
    earlier = save(f"{HEADER}\nu,c,{T - 9000}\n", "earlier.csv")
    assert showings([earlier, shown], columns={"label": "clicked"}) == "a@ b@*"


def test_a_label_of_1_is_a_click_whatever_its_behaviour(save, showings):
    rows = f"u,a,{T},0,view\nu,b,{T},1,buy\nu,a,{T + 5},,dislike\nu,c,{T},,view\n"
    path = save(f"{HEADER},label,behavior\n{rows}")
    assert showings(path) == "a@ b@*"
    assert [event.behavior for event in records_of(path)[0]] == ["buy", "dislike"]


def test_a_stream_of_showings_and_acts_needs_to_be_told_which_is_which(save, showings):
    acts = [("Impression", "a", 1, 0), ("Impression", "b", 2, 0), ("click", "b", 2, 4), ("cart", "a", 1, 9)]
    path = save(
        [
            {"act": act, "user_id": "u", "timestamp": T + at, "of": {"id": id_, "nth": nth}}
            for act, id_, nth, at in acts
        ]
    )
    columns = {"behavior": "act", "item_id": "of.id", "position": "of.nth"}
    with pytest.raises(UserError, match=r"'impression' looks like a showing.*--shown impression"):
        records_of(path, columns=columns)
    with pytest.raises(UserError, match=r"--shown seen: no row.*cart, click, impression"):
        records_of(path, columns=columns, shown=["seen"])
    assert showings(path, columns=columns, shown=["impression"]) == "a@1 b@2*"
    assert len(records_of(path, columns=columns, shown=["none"])[0]) == 4


PAGE_COLUMNS = {"item_id": "in_view", "clicked": "ids_clicked"}


@pytest.mark.parametrize(
    ("page", "clicked"),
    [("1|2|3", "2.0"), ('"[1, 2, 3]"', "[2]"), ("[1 2 3]", "2"), ("\"['1', '2', '3']\"", "2|2")],
)
def test_a_row_may_be_a_page_in_any_spelling_of_a_list(save, showings, page, clicked):
    header = "user_id,timestamp,in_view,ids_clicked\n"
    path = save(f"{header}u,{T},{page},{clicked}\n{header}v,{T},4,\nw,{T},,5\nx,{T},,\n")
    assert showings(path, columns=PAGE_COLUMNS) == "1@0 2@1* 3@2 4@0"
    assert records_of(path, columns=PAGE_COLUMNS)[0] == [Event("u", T * 1000, "2"), Event("w", T * 1000, "5")]


def test_pages_in_parquet_keep_their_lists_in_step(tmp_path, showings):
    path = tmp_path / "pages.parquet"
    with connect() as db:
        rows = f"VALUES (7, {T}, [1, 2], [2, 1], [5, 6], [0.5, NULL]), (8, {T}, [3], [3], [0], [1.5])"
        db.execute(
            f"COPY (FROM ({rows}) t(user_id, timestamp, in_view, ids_clicked, position, bid)) TO '{path}'"
        )
    assert showings(path, columns=PAGE_COLUMNS) == "1@5* 2@6* 3@0*"
    pages = records_of(path, per_item=["bid"], columns=PAGE_COLUMNS)[1]
    assert [page.features for page in pages] == [{"bid": ("0.5", None)}, {"bid": ("1.5",)}]
    with pytest.raises(UserError, match="--column clicked=ids_clicked"):
        records_of(path, columns={"item_id": "in_view"})


def test_mind(save, showings):
    path = save(
        "1\tU1\t11/12/2019 8:36:57 PM\tN1 N2\tN3-0 N4-1\n2\tU2\t11/11/2019 1:05:00 AM\t\tN4-1\n", "b.tsv"
    )
    assert showings(path, format="mind") == "N3@0 N4@0* N4@1*"
    assert records_of(path, format="mind")[0][0] == Event("U1", 1573591017000, "N4", "", "1")
    news = save('N3\tsports\tgolf\t"Hole" in one\t\thttp://a\t[{"Label": "x"}]\t[]\n', "news.tsv")
    with connect() as db:
        assert "histories are left out" in read_log(db, path, Layout("mind")).table.summary()
        items = db.execute(
            f"SELECT item_id, category, title FROM {read_items(db, news, Layout('mind')).name}"
        )
        assert items.fetchall() == [("N3", "sports", '"Hole" in one')]


def test_metarank(save, showings):
    def ranking(id_, at, items):
        listed = [{"id": item, "fields": [{"name": "bm25", "value": 2.5}]} for item in items]
        fields = [{"name": "query", "value": "hat"}]
        return {
            "event": "ranking",
            "id": id_,
            "timestamp": at,
            "session": "u",
            "items": listed,
            "fields": fields,
        }

    tags = [{"name": "category", "value": ["x", "y"]}, {"name": "price", "value": 3.0}]
    click = {"event": "interaction", "ranking": "r1", "timestamp": T + 9, "user": "u", "type": "click"}
    path = save(
        [
            {"event": "item", "id": "e1", "item": "a", "timestamp": T, "fields": tags},
            {"event": "user", "id": "e2", "user": "u", "fields": [{"name": "age", "value": 30}]},
            *(
                ranking("r1", f"{T}000", "ab"),
                ranking("r2", "2023-11-14T22:13:25Z", "b"),
                click | {"item": "b"},
            ),
        ]
    )
    assert showings(path, format="metarank") == "a@0 b@0 b@1*"
    page = records_of(path, ["query"], ["bm25"], format="metarank")[1][0]
    assert (page.context, page.features) == ({"query": "hat"}, {"bm25": ("2.5", "2.5")})
    with connect() as db:
        for read, expected in ((read_items, ("a", "x|y", "3")), (read_users, ("u", "30"))):
            assert db.execute(f"FROM {read(db, path, Layout('metarank')).name}").fetchall() == [expected]


def test_blank_labels_beside_ones_are_asked_about(save, showings):
    path = save(f"{HEADER},label\nu,a,{T},\nu,b,{T},1\nu,c,{T},NA\n")
    with pytest.raises(UserError, match=r"--blank-labels 0.*--blank-labels skip"):
        records_of(path)
    assert showings(path, blank_labels="0") == "a@ b@* c@"
    assert records_of(path, blank_labels="skip")[:2] == ([Event("u", T * 1000, "b")], [])


def test_a_missing_request_id_or_value_is_none(save, showings):
    path = save(f"{HEADER},label,request_id,value\nu,a,{T},0,None,\nu,a,{T + 5},1,None,nan\nu,b,{T},1,r,2\n")
    assert showings(path) == "a@ a@* b@*"
    assert [event[4:] for event in records_of(path)[0]] == [("r", 2), (None, None)]


@pytest.mark.parametrize("format", ["mind", "metarank"])
def test_a_dump_is_read_under_the_format_that_its_items_need(tmp_path, format):
    events = [Event("u", T * 1000, "N1", "click", "r")]
    write_dump(tmp_path / "dump.jsonl", store_log(events))
    assert records_of(tmp_path / "dump.jsonl", format=format)[0] == events


def test_a_position_may_be_unknown(save, showings):
    path = save(f"{HEADER},label,position\nu,a,{T},0,1.0\nu,b,{T},1,\nu,c,{T},0,-1\n")
    assert showings(path) == "a@1 b@* c@"


@pytest.mark.parametrize(
    ("content", "layout", "message"),
    [
        (f"{HEADER},label,position\nu,a,1,0,0\nu,b,1,0,top\n", {}, 'line 3, the position value "top"'),
        (f"{HEADER},label,rank\nu,a,1,0,2.5\n", {"columns": {"position": "rank"}}, 'line 2, .*"2.5"'),
        (f"{HEADER},sum\nu,a,1,free\n", {"columns": {"value": "sum"}}, '"free" is not a number'),
        (f"{HEADER}\nu,a,1\n", {"columns": {"value": "sum"}}, "no column 'sum' for --column value"),
        (f"{HEADER},clicked\nu,a,1,\nu,b,1,1\n", {}, "--column label=clicked"),
        (f"{HEADER},seen\nu,b,1,a|b\n", {"columns": {"item_id": "seen"}}, "--column clicked=item_id"),
        (
            f"{HEADER},seen\nu,b,1,a b\n",
            {"columns": {"item_id": "seen", "clicked": "item_id"}},
            "such as 'a b'",
        ),
        (f"{HEADER},hit\nu,a,1,1\n", {"columns": {"clicked": "hit"}}, "--column label=hit"),
        (
            "user_id,in_view,timestamp\nu,a|b,1\n",
            {"columns": {"item_id": "in_view"}},
            "--column clicked=NAME",
        ),
        (f"{HEADER},Event Type\nu,a,1,AD_IMPRESSION\n", {}, "behavior=event_type --shown ad_impression"),
        (f"{HEADER}\nu,N1-0 N2-1,1\n", {}, "--format mind"),
        ("1\tU1\t11/12/2019 8:36:57 PM\tN1\tN3 N4\n", {"format": "mind"}, "does not say which items"),
    ],
)
def test_what_would_be_misread_is_refused(save, content, layout, message):
    with pytest.raises(UserError, match=message):
        records_of(save(content), **layout)


@pytest.mark.parametrize(
    ("behaviors", "layout", "flags", "clicks"),
    [
        (["view"], {}, {}, ["view"]),
        (["", "click", "buy"], {}, {}, ["", "click"]),
        (["pv", "buy"], {"format": "taobao"}, {}, ["pv"]),
        (["pv", "buy", "click"], {"format": "taobao"}, {"clicks": ("buy",)}, ["buy"]),
    ],
)
def test_what_counts_as_a_click(save, behaviors, layout, flags, clicks):
    path = save(f"{HEADER},behavior\n" + "".join(f"u,a,{T},{name}\n" for name in behaviors))
    with connect() as db:
        log = read_log(db, path, Layout(**layout))
        credit_events(db, log, log.rule(flags), pytest.fail)
        assert [
            name
            for (name,) in db.execute('SELECT behavior FROM credited WHERE "is click" ORDER BY 1').fetchall()
        ] == clicks


def test_unclear_clicks_are_asked_for_and_rare_ones_are_warned_of(save):
    path = save(f"{HEADER},behavior\nu,a,{T},buy\n" + "".join(f"u,a,{T + at},view\n" for at in range(200)))
    warnings = []
    with connect() as db:
        log = read_log(db, path, Layout())
        with pytest.raises(UserError, match=r"'view' \(200\), 'buy' \(1\).*--clicks view"):
            credit_events(db, log, log.rule({}), warnings.append)
        credit_events(db, log, log.rule({"clicks": ("buy",)}), warnings.append)
    assert [text[:32] for text in warnings] == ["only 1 of 201 events are clicks."]

"""Files as they come: every way to save one log gives the same events, and a bad one a clear error."""

import bz2
import gzip
import json
import lzma
import os
import threading

import pytest

from penchant.cli.options import layout
from penchant.errors import UserError
from penchant.files import Layout, column_name, connect, quoted, read_events, read_items, read_users
from penchant.files.reading.files import zstd

HEADER = "user_id,item_id,timestamp"
CLEAN = f"""{HEADER},behavior,device type
17850,00123,2024-03-01T10:00:00Z,pv,phone
17850,123456789012345678901234567890,2024-03-14T18:30:05Z,buy,
13047,café,2024-04-25T00:00:59Z,,desk top
"""
EVENTS = [
    ("17850", "00123", 1709287200000, "pv", None, "phone"),
    ("17850", "123456789012345678901234567890", 1710441005000, "buy", None, None),
    ("13047", "café", 1714003259000, "", None, "desk top"),
]
LINES = CLEAN.splitlines()
RECORDS = [dict(zip(LINES[0].split(","), line.split(","), strict=True)) for line in LINES[1:]]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TITLED = 'Clicks, "March\n\nExported by,me,,,\n,,,,\n' + CLEAN


@pytest.fixture(scope="module")
def db():
    with connect() as db:
        yield db


@pytest.fixture
def load(db, tmp_path):
    def load(content, name="log.csv", reader=read_events, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = reader(db, path, Layout(**options))
        return table, db.execute(f"FROM {table.name}").fetchall()

    return load


RESAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "pipes.txt": CLEAN.replace(",", "|"),
    "excel.csv": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "byte-order-mark.csv": "\ufeff" + CLEAN,
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "mixed-ends.csv": CLEAN.replace("\n", "\r\n", 2),
    "no-final-newline.csv": CLEAN.rstrip(),
    "header.csv": CLEAN.replace(LINES[0], " User ID ,itemId,TIMESTAMP,Behaviour,Device-Type"),
    "spaces.csv": CLEAN.replace(",", " ,\u00a0"),
    "empty-rows.csv": "\n\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title.csv": TITLED,
    "title-windows.csv": TITLED.replace("\n", "\r\n"),
    "title-old-mac.csv": TITLED.replace("\n", "\r"),
    "title-pasted-on-windows.csv": "Clicks\r\n\r\n" + CLEAN,
    "title-pasted-on-unix.csv": "Clicks\n\n" + CLEAN.replace("\n", "\r\n"),
    "title-pasted-between.csv": "Clicks\nMarch\r\n\r\n" + CLEAN,
    "title-on-two-lines.csv": '"Clicks\nin March",,,,\n' + CLEAN,
    "quoted.csv": "".join('"' + line.replace(",", '","') + '"\n' for line in LINES),
    "trailing-separator.csv": CLEAN.replace("\n", ",\n"),
    "short-rows.csv": CLEAN.replace("buy,", "buy"),
    "nulls.csv": CLEAN.replace("buy,", "buy,NULL").replace(",,", ",\\N,"),
    "dataframe.csv": "".join(f"{index or ''},{line}\n" for index, line in enumerate(LINES))
    .replace("17850", "17850.0")
    .replace("13047", "13047.0"),
    "it's [a] *=b.CSV.GZ": gzip.compress(CLEAN.encode()),
    "log.csv.bz2": bz2.compress(CLEAN.encode()),
    "titled.csv.zst": zstd.compress(TITLED.encode()),
    "header-on-two-lines.csv": CLEAN.replace("device type", '"device\ntype"'),
    "log.csv.xz": lzma.compress(CLEAN.encode()),
    "log.jsonl": JSON_LINES,
    "json-without-a-suffix": "\ufeff" + JSON_LINES,
    "numbers.jsonl": JSON_LINES.replace('"17850"', "17850.0").replace(f'"{EVENTS[1][1]}"', EVENTS[1][1]),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", RESAVED)
def test_resaved_copies_give_the_same_events(load, name):
    table, rows = load(RESAVED[name], name)
    assert rows == EVENTS
    assert (table.extras, table.rows, table.skipped) == (("device_type",), 3, {})


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "utf-16"])
def test_another_encoding_needs_its_flag(load, encoding):
    assert load(CLEAN.encode(encoding), encoding=encoding)[1] == EVENTS
    with pytest.raises(UserError, match="--encoding"):
        load(CLEAN.encode(encoding))


def test_a_pipe_is_read(load, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert load(None, "pipe")[1] == EVENTS


def test_parquet_types_become_text(db, load, tmp_path):
    db.execute(f"""COPY (SELECT 17850::DOUBLE AS "User ID", 18446744073709551615::UBIGINT AS item_id,
        TIMESTAMPTZ '2024-03-01 11:00:00.250+01' AS timestamp, false AS label, ['a', 'b'] AS tags,
        'nan'::DOUBLE AS price) TO '{tmp_path}/log.parquet'""")
    _, rows = load(None, "log.parquet")
    assert rows == [("17850", "18446744073709551615", 1709287200250, "", 0, "a|b", None)]


def test_incomplete_rows_are_counted(load):
    table, rows = load(
        f"{HEADER},label\n,a,1,1\nNA,a,1,1\nu,,1,1\nu,a,,1\nu,a,1,\nu,a,2,No\n{HEADER},label\n"
    )
    assert rows == [("u", "a", 2000, "", 0)]
    assert table.summary() == (
        "read 1 row; skipped 2 with no user, 1 with no item, 1 with no label, 1 with no time"
    )


def test_a_point_stays_in_a_column_that_is_not_whole_numbers(load):
    _, rows = load(f"{HEADER}\n7.0,1.0,1\n8,1.1,1\n")
    assert [row[:2] for row in rows] == [("7", "1.0"), ("8", "1.1")]


def test_a_json_key_that_starts_late_is_read(load):
    line = '{"user_id": 1, "item_id": 2, "timestamp": 3%s}\n'
    _, rows = load(line % "" * 30_000 + line % ', "behavior": "buy"', "log.jsonl")
    assert rows[-1] == ("1", "2", 3000, "buy", None)


def test_json_keys_may_change_case_between_rows(load):
    _, rows = load('{"item_id": 1, "Size": "S"}\n{"Item ID": 2, "size": "M"}\n', "items.jsonl", read_items)
    assert rows == [("1", "S"), ("2", "M")]


def test_the_last_value_of_an_item_wins_in_a_long_file(load):
    lines = "".join(f"{row % 3},c{row},Yes\n" for row in range(300_000))
    table, rows = load("item_id,category,available\n" + lines + "0,,0\n", reader=read_items)
    assert rows == [("1", "c299998", "true"), ("2", "c299999", "true"), ("0", "c299997", "false")]
    assert (table.rows, table.merged) == (3, 299_998)


@pytest.mark.parametrize(
    "content",
    ['item_id,title\n1,"""Al"" 5"""\n', 'item_id,title\n1,"\\"Al\\" 5\\""\n', 'item_id\ttitle\n1\t"Al" 5"\n'],
)
def test_quotes_inside_a_cell(load, content):
    assert load(content, reader=read_items)[1] == [("1", '"Al" 5"')]


def test_column_flags_serve_every_file(load):
    columns = {"user_id": "Customer ID", "item_id": "sku", "label": "clicked", "title": "name"}
    table, rows = load("CustomerID,SKU,timestamp,clicked,label,rating\nu,a,1,0,red,5\n", columns=columns)
    assert (table.extras, rows) == (("label_2", "rating"), [("u", "a", 1000, "", 0, "red", "5")])
    table, rows = load("item_id,Name\na,Hat\n", reader=read_items, columns=columns)
    assert (table.extras, rows) == (("title",), [("a", "Hat")])
    with pytest.raises(UserError, match="no column 'clicked' for --column label"):
        load("CustomerID,SKU,timestamp,label\nu,a,1,0\n", columns=columns)


def test_any_header_is_only_a_name(db, load):
    names = ["rowid", '"a""; DROP--"', "day", "place", "dmy", "c0", "{x}", "Größe (cm)", "time text"]
    table, _ = load(f"{HEADER},{','.join(names)}\nu,a,31/1/2024,1,2,3,4,5,6,7,8,9\n")
    assert db.execute(f"SELECT {', '.join(map(quoted, table.extras))} FROM {table.name}").fetchall() == [
        tuple("123456789")
    ]
    assert column_name(" GRÖSSE  (cm)") in table.extras


FILM = {"item_id": "7", "title": '"Léon", A: B', "category": "Crime|Drama"}
CLICK = {"user_id": "5", "item_id": "7", "timestamp": 959821507000, "behavior": "", "label": None}
PRESETS = [
    ("movielens", "ratings.dat", "5::7::3::959821507\n", CLICK | {"rating": "3"}),
    ("movielens", "u.data", "5\t7\t3\t959821507\n", CLICK | {"rating": "3"}),
    ("movielens", "r.csv", "userId,movieId,rating,timestamp\n5,7,3,959821507\n", CLICK | {"rating": "3"}),
    ("movielens", "movies.dat", '7::"Léon", A: B::Crime|Drama\n'.encode("latin-1"), FILM),
    ("movielens", "movies.csv", 'movieId,title,genres\n7,"""Léon"", A: B",Crime|Drama\n', FILM),
    (
        "movielens",
        "users.dat",
        "5::F::1::10::04067\n",
        {"user_id": "5", "gender": "F", "age": "1", "occupation": "10", "zip_code": "04067"},
    ),
    ("taobao", "log.csv", "5,7,9,pv,959821507\n", CLICK | {"behavior": "pv", "category": "9"}),
    ("amazon", "reviews.json", '{"reviewerID": "5", "asin": "7", "unixReviewTime": 959821507}', CLICK),
    (
        "amazon",
        "meta.json",
        json.dumps({"asin": "7", "title": FILM["title"], "category": ["Crime", "Drama"]}),
        FILM,
    ),
    ("recbole", "a.inter", "user_id:token\titem_id:token\ttimestamp:float\n5\t7\t959821507.0\n", CLICK),
    (
        "recbole",
        "a.item",
        'item_id:token\tmovie_title:token_seq\tclass:token_seq\n7\t"Léon", A: B\tCrime Drama\n',
        FILM,
    ),
]


@pytest.mark.parametrize(("format", "name", "content", "expected"), PRESETS)
def test_presets(db, load, format, name, content, expected):
    reader = read_events if "label" in expected else read_items if "item_id" in expected else read_users
    table, (row,) = load(content, name, reader, format=format)
    assert dict(zip(db.table(table.name).columns, row, strict=True)) == expected


LONG = (HEADER + "\n" + "".join(f"{row},{row * 7},1\n" for row in range(100_000))).encode()
BAD = {
    "missing.csv": (None, "No such file"),
    "empty.csv": ("", "is empty"),
    "columns.csv": ("Report\nwho;item_id;when\n", "no user_id.*'who', 'item_id', 'when'.*--column.*--format"),
    "twins.csv": (f"{HEADER},User ID\n", "'user_id' and 'User ID'"),
    "long-row.csv": (f"{HEADER}\nu,a,1\nu,a,b,1\n", "line 3 .*u,a,b,1.* more cells"),
    "quote.csv": (f'{HEADER}\nu,"a,1\nu,b,2\n', "line 2 .*quote"),
    "long-id.csv": (f"{HEADER}\nu,{'é' * 65},1\n", 'item_id value "ééé.* over 128 bytes'),
    "nul.csv": (f"{HEADER}\nu\0x,a,1\n", r'"u\\u0000x" holds a NUL'),
    "rounded.csv": (f"{HEADER}\n1.23457E+11,a,1\n", r'"1.23457E\+11" .*lost digits'),
    "rounded.jsonl": ('{"user_id": 1.2345678901234568e17, "item_id": 1, "timestamp": 1}', "lost digits"),
    "label.csv": (f"{HEADER},label\nu,a,1,4.5\n", '"4.5" is neither 1 nor 0'),
    "broken.jsonl": (JSON_LINES + '{"user_id": ', "Malformed JSON"),
    "values.jsonl": (JSON_LINES + "5\n", "JSON object"),
    "cut.csv.gz": (gzip.compress(LONG, 1)[:-1000], "whole"),
    "cut.csv.zst": (zstd.compress(LONG)[:-1000], "whole"),
    "late-latin.csv": (LONG + b"\xe9,a,1\n", "--encoding"),
    "late-quote.csv": (LONG + b'u,a,"1\nu,b,2\n', "line 100002 .*quote"),
    "cut.parquet": (b"PAR1" + bytes(40), "whole"),
    "book.xlsx": (b"PK\x03\x04" + bytes(40), "whole"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(load, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        load(content, name)


def test_flags_become_a_layout():
    assert layout("Taobao", ["User ID=a=b"], None, "DMY") == Layout("taobao", {"user_id": "a=b"}, None, "dmy")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("netflix", None, None, None), "--format must be one of movielens"),
        ((None, ["user_id"], None, None), "OURS=YOURS"),
        ((None, ["CustomerID=user_id"], None, None), "must be one of user_id"),
        ((None, ["label=a", "label=b"], None, None), "twice"),
        ((None, None, "klingon", None), "--encoding klingon"),
        ((None, None, None, "day"), "--date-order must be one of dmy"),
    ],
)
def test_a_bad_flag_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        layout(*flags)

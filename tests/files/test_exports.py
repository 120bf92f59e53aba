"""The forms that real exports have: each is read rightly, or refused with its cause."""

import datetime
import io
import json
import random
import tarfile
import zipfile

import pytest
import xlsxwriter

from penchant.errors import UserError
from penchant.files import Layout, connect, read_events, read_items, read_users
from penchant.files.reading import archives, ties
from penchant.files.reading.files import OPENERS
from penchant.records.amounts import plain_number
from penchant.records.names import behavior_name

HEADER = "user_id,item_id,timestamp"
LOG = f"{HEADER}\nu,a,1\nv,b,2\n"
PAIRS = [("u", "a", 1000, "", None), ("v", "b", 2000, "", None)]


@pytest.fixture(scope="module")
def db():
    with connect() as db:
        yield db


@pytest.fixture
def read(db):
    def read(paths, reader=read_events, features=(), **options):
        table = reader(db, paths, Layout(**options), *([features] if features else []))
        return table, db.execute(f"FROM {table.name}").fetchall()

    return read


@pytest.fixture
def save(tmp_path):
    def save(content, name="file.csv"):
        if isinstance(content, list):
            content, name = "".join(json.dumps(record) + "\n" for record in content), "file.jsonl"
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def prices(cells):
    return "item_id;price\n" + "".join(f"{at};{cell}\n" for at, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9.992", "1.250", "1e3"], [9.992, 1.25, 1000]),
        (["$5.50", "$1,299", "-$3", "($4.00)"], [5.5, 1299, -3, -4]),
        (["9.5", "1,299", "12,34,567.00"], [9.5, 1299, 1234567]),
        (["12,5", "1,299", "7"], [12.5, 1.299, 7]),
        (["1.299,50 €", "1.299", "12,- €", "3 EUR"], [1299.5, 1299, 12, 3]),
        (["1\u202f299,5", "1 000"], [1299.5, 1000]),
        (["CHF 1'299.50"], [1299.5]),
        (["\u2014", "-", "", "3"], [None, None, None, 3]),
    ],
)
def test_numbers_as_people_write_them(read, save, cells, expected):
    _, rows = read(save(prices(cells)), read_items)
    assert [price and float(price) for _, price in rows] == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["999", "1,299"], "'1,299' in the column price is ambiguous.*--decimal-mark"),
        (["12,50", "9.992"], "'9.992' in the column price is ambiguous"),
        (["12,50", "9.5"], "point in '9.5' and a decimal comma in '12,50'"),
        (["$5", "5 €"], "mixes currencies"),
    ],
)
def test_an_unclear_column_of_numbers_is_refused_if_it_is_used(read, save, cells, message):
    with pytest.raises(UserError, match=message):
        read(save(prices(cells)), read_items)
    assert [row[1] for row in read(save(prices(cells)), read_items, features=["other"])[1]] == cells


def test_a_flag_settles_the_decimal_mark(read, save):
    file = save(prices(["1,299", "2.500"]))
    assert read(file, read_items, decimal_mark="point")[1] == [("0", "1299"), ("1", "2.500")]
    assert read(file, read_items, decimal_mark="comma")[1] == [("0", "1.299"), ("1", "2500")]


def test_any_amount_reads_back_alone():
    draw = random.Random(0)
    for _ in range(300):
        amount = draw.randrange(-(10**9), 10**9) // 10 ** draw.randrange(8) / 100
        thousands, decimal = draw.choice([",.", ".,", " ,", "'."])
        text = f"{amount:,.2f}".translate({ord(","): thousands, ord("."): decimal})
        assert float(plain_number(draw.choice(["{}", "${}", "{} €", "USD {}"]).format(text))) == amount
    for text, message in (("1,299", "could be 1.299 or 1299"), ("1,2,3", "cannot be read")):
        with pytest.raises(UserError, match=message):
            plain_number(text)


def test_gaps_in_a_column_of_numbers_are_counted_and_shown(read, save):
    table, _ = read(save(prices(["1", "2", "$3", "-", "", "call us"])), read_items)
    assert table.notes == (
        "price is missing in 2",
        "price cannot be read as a number in 1, such as 'call us'",
    )


def test_text_codes_and_lists_are_not_amounts(read, save):
    item = {"item_id": "a", "title": "1,5", "zip_code": "123 456", "size": "XL", "look": [0.25, -1e-05, 3]}
    (row,) = read(save([item]), read_items)[1]
    assert (row[1], *row[3:]) == ("1,5", "XL", "123 456") and list(map(float, row[2].split("|"))) == item[
        "look"
    ]


def test_a_context_column_is_settled_like_an_attribute(read, save):
    _, rows = read(save(f'{HEADER},cart\nu,a,1,"12,5"\n'), features=["cart"])
    assert rows[0][-1] == "12.5"


BASKET = [("u", "a", 1000, "", None), ("u", "7", 1000, "", None)]


@pytest.mark.parametrize(
    ("content", "path"),
    [
        ([{"user_id": "u", "timestamp": 1, "item_id": ["a", 7]}], "item_id"),
        ([{"user_id": "u", "timestamp": 1, "cart": {"lines": [{"sku": "a"}, {"sku": 7}]}}], "cart.lines.sku"),
        ([{"user_id": "u", "timestamp": 1, "p": [{"id": sku}, {"id": "z"}]} for sku in "a7"], "p[0].id"),
        ([{"user_id": "u", "timestamp": 1, "p.id": sku} for sku in "a7"], "p.id"),
        (f"{HEADER}\nu,\"['a', 7]\",1\n", "item_id"),
        ('user_id\ttimestamp\tp\nu\t1\t{"id": "a"}\nu\t1\t{"id": 7}\n', "p.id"),
    ],
)
def test_lists_and_paths(read, save, content, path):
    table, rows = read(save(content), columns={"item_id": path})
    assert (rows, table.skipped) == (BASKET, {})


def test_paths_through_one_list_stay_in_step(db, read, save, tmp_path):
    steps = [{"aid": 1, "ts": 5, "type": "Cart"}, {"ts": 6}, {"aid": 3, "ts": 7}]
    file = save([{"session": 9, "events": steps}, {"session": 8, "events": []}])
    db.execute(f"COPY (FROM '{file}') TO '{tmp_path}/file.parquet'")
    columns = {
        "user_id": "session",
        "item_id": "events.aid",
        "timestamp": "events.ts",
        "behavior": "events.type",
    }
    for path in (file, tmp_path / "file.parquet"):
        table, rows = read(path, columns=columns)
        assert (rows, table.skipped) == (
            [("9", "1", 5000, "cart", None), ("9", "3", 7000, "", None)],
            {"no item": 2},
        )


@pytest.mark.parametrize(
    ("change", "columns", "message"),
    [
        ({"item_id": {"id": 1}}, {}, "item_id value .* list or an object"),
        ({"item_id": [{"id": 1}]}, {}, "item_id value .* list or an object"),
        ({"user_id": ["u", "v"]}, {}, "user_id value .* list or an object"),
        ({"item_id": [1, 2, 3], "timestamp": [1, 2]}, {}, "one entry for each item"),
        ({"p": {"kind": "buy"}}, {"behavior": "p.knd"}, "no row has a value at 'p.knd'"),
        ({"user_id": None}, {}, "nothing could be loaded.*1 with no user"),
    ],
)
def test_what_cannot_be_an_event_is_refused(read, save, change, columns, message):
    with pytest.raises(UserError, match=message):
        read(save([{"user_id": "u", "item_id": "a", "timestamp": 1} | change]), columns=columns)


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ('item_id\ttitle\n1\t"Open\n2\tPlain\n3\t12"\n', ['"Open', "Plain", '12"']),
        ('item_id\ttitle\tby\n1\t"Open\tMe"\n', ['"Open']),
        ('item_id\ttitle\n1\t"Two\nlines"\n', ["Two\nlines"]),
        ('item_id,title\n1,"Hello\nyou, there"\n', ["Hello\nyou, there"]),
        ('item_id,title,by\n1,"24\\", black",x\n2,"C:\\\\",x\n3,\\N,x\n', ['24", black', "C:\\", None]),
        ("item_id,title\n1,black\\, white\n", ["black, white"]),
        ('item_id,title\n1,"C:\\"\n', ["C:\\"]),
    ],
)
def test_quotes_and_escapes(read, save, content, titles):
    assert [row[1] for row in read(save(content), read_items)[1]] == titles


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{HEADER},title\nu,z,1,x\nu,a,1,"Open\nu,b,2,12"\n', "line 3 has a quote"),
        (f'{HEADER},title\nu,a,1,"24\\", black"\nu,b,2,x,y\n', "line 3 .* more cells"),
        ('user_id,item_id,timestamp\nu,"a,1\nu,b,2\nu,c",3\n', "line 2 has a quote"),
        (LOG.encode() + b"caf\xe9,a,1\n", "line 4 is not utf-8"),
        ('\n// note\n{"user_id": 1}\n', "line 2 "),
        ('[\n{"user_id": 1},\n{"user_id" 2}\n]', "line 3"),
        ("7,2024-03-01T10:00:00Z,21\n", "no header.*--no-header"),
    ],
)
def test_a_fault_is_named_with_its_line(read, save, content, message):
    with pytest.raises(UserError, match=message):
        read(save(content, "file.jsonl" if "{" in str(content) else "file.csv"))


def test_a_quote_swallows_no_rows_of_two_columns(read, save):
    with pytest.raises(UserError, match="line 2 has a quote"):
        read(save('item_id,title\n1,"Open\n2,Plain\n3,12"\n'), read_items)


def test_a_blank_keeps_an_items_earlier_value(read, save):
    first = save("Handle,Title,Published,Price\nmug,Mug,false,10\ncap,Cap,true,5\nmug,,,11\n", "a.csv")
    second = save("Handle,Published,Price,Colour\nmug,,-,red\n", "b.csv")
    table, rows = read(
        [first, second], read_items, item_columns={"item_id": "Handle", "available": "Published"}
    )
    assert rows == [("cap", "Cap", "true", "5", None), ("mug", "Mug", "false", "11", "red")]
    assert (
        table.summary()
        == "read 2 rows; merged 2 more into another row of the same id; they come from 2 files"
    )


def test_a_total_or_a_fence_is_not_a_user(read, save):
    table, rows = read(save("```csv\nuser_id,age\nu,30\nTotal,30\n```\n"), read_users)
    assert (rows, table.skipped) == ([("u", "30")], {"a total in place of a user": 1})


def test_a_total_is_not_an_item(read, save):
    table, rows = read(save("item_id,title,price\nTotal,Cereal,3\nTotal,,3\n"), read_items)
    assert (rows, table.skipped) == ([("Total", "Cereal", "3")], {"a total in place of an item": 1})


def test_the_items_may_name_their_id_in_their_own_way(read, save):
    file, columns = save("Variant SKU\na\n"), {"item_id": "Lineitem sku"}
    assert read(file, read_items, columns=columns, item_columns={"item_id": "Variant SKU"})[1] == [("a",)]
    with pytest.raises(UserError, match="--item-column item_id=NAME"):
        read(file, read_items, columns=columns)


@pytest.mark.parametrize("name", ["click", "isClicked", "has_clicked", "Target", "y"])
def test_a_label_by_another_name_is_not_ignored(read, save, name):
    file = save(f"{HEADER},{name},is_mobile\nu,a,1,0,0\nu,b,2,1,1\n")
    with pytest.raises(UserError, match=r"looks like a label.*--column label=.*--ignore-column"):
        read(file)
    assert [row[4] for row in read(file, columns={"label": name})[1]] == [0, 1]
    assert read(file, ignored=[name])[0].extras == ("is_mobile",)
    assert read(file, features=[name.lower()])[0].rows == 2


def test_a_behaviour_has_one_spelling_in_files_and_requests(db):
    text = "".join(map(chr, [*range(1, 0x250), *range(0x370, 0x530)])) + " \u0391\u03a3"
    assert db.execute("SELECT lower(?)", [text]).fetchall() == [(behavior_name(text),)]


@pytest.mark.parametrize("rows_per_pass", [2, 100])
def test_tied_times_are_counted_and_a_column_orders_them(read, save, monkeypatch, rows_per_pass):
    monkeypatch.setattr(ties, "ROWS_PER_PASS", rows_per_pass)
    file = save(f"{HEADER},order\nu,c,1,9\nu,a,1,10\nu,b,1,200\nu,b,1,200\nu,d,1.001,1\nv,a,1,7\n")
    table, _ = read(file)
    assert (table.tied, table.repeats, table.extras) == (3, 1, ("order",))
    table, rows = read(file, columns={"order": "order"})
    assert [row[2] for row in rows] == [1000, 1001, 1002, 1002, 1003, 1000]
    assert (table.tied, table.repeats, table.extras) == (0, 1, ())
    with pytest.raises(UserError, match=r"--column order .*'a'"):
        read(file, columns={"order": "item_id"})


@pytest.mark.parametrize("suffix", ["parquet", "csv", "json"])
def test_a_partitioned_folder_or_a_glob(db, read, save, tmp_path, suffix):
    rows = "FROM (VALUES ('u', 'a', 1, 'add to/cart'), ('v', 'b', 2, NULL))"
    rows += " AS log(user_id, item_id, timestamp, behavior)"
    db.execute(f"COPY ({rows}) TO '{tmp_path}/log' (FORMAT {suffix}, PARTITION_BY behavior)")
    for name, content in (("_SUCCESS", "{}"), (".part.crc", "x"), ("_temporary/part", "x"), ("empty", "")):
        save(content, f"log/{name}")
    for paths in ("log", "log/*", f"**/*.{suffix}"):
        assert sorted(read(tmp_path / paths)[1]) == [("u", "a", 1000, "add to/cart", None), PAIRS[1]]


def test_several_files_may_differ_in_format_and_columns(db, read, save, tmp_path):
    db.execute(f"COPY (SELECT 5.0::DOUBLE userId, 'c' item_id, 3 AS timestamp) TO '{tmp_path}/c.parquet'")
    log, later = save(LOG), save([{"user_id": "w", "item_id": "d", "timestamp": 4, "device": "tv"}])
    _, rows = read([log, tmp_path / "c.parquet", later, log])
    assert [(row[0], row[-1]) for row in rows] == [("u", None), ("v", None), ("5", None), ("w", "tv")]
    with pytest.raises(UserError, match=r"notes\.txt: there is no user_id"):
        read([log, save("Hello\n", "notes.txt")])


def test_columns_are_numbered_without_a_header(read, save):
    options = {"no_header": True, "columns": {"user_id": "1", "timestamp": "2", "item_id": "3"}}
    assert read(save("1;2;3\nu;1;a,b\n"), **options)[1] == [
        ("1", "3", 2000, "", None),
        ("u", "a,b", 1000, "", None),
    ]
    assert read(save("item_id,title\na,Hat\n"), read_items, **options)[1] == [("a", "Hat")]


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def tarred(files, packing="gz"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=f"w:{packing}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.mark.parametrize(
    "pack", [zipped, tarred, lambda files: tarred(files, ""), lambda files: tarred(files, "xz")]
)
def test_an_archive_of_one_file(read, save, pack):
    assert read(save(pack({"./export/log.csv": LOG, "__MACOSX/._log.csv": "x"})))[1] == PAIRS
    with pytest.raises(UserError, match=r"several files, such as 'a\.csv' and 'b\.csv'"):
        read(save(pack({"a.csv": LOG, "b.csv": LOG})))


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_that_unpacks_past_the_limit_is_refused(read, save, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 2**20)
    with pytest.raises(UserError, match="over 200 times its size and over 1 MB"):
        read(save(pack({"log.csv": LOG + "u,a,1\n" * 2**18})))


@pytest.mark.parametrize("packing", ["gzip", "zstd", "bzip2", "xz"])
def test_compressed_text_has_the_same_limit(read, tmp_path, monkeypatch, packing):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 2**20)
    with OPENERS[packing](tmp_path / "log", "wt") as log:
        log.write(LOG + "u,a,1\n" * 2**18)
    with pytest.raises(UserError, match="over 200 times its size"):
        read(tmp_path / "log")


def test_a_workbook_with_a_far_off_cell_is_refused(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", HEADER.split(","))
        sheet.write("XFD1048576", "x")
    with pytest.raises(UserError, match="far-off cell"):
        read(tmp_path / "log.xlsx")


def test_a_workbooks_first_sheet_of_cells(read, tmp_path):
    def workbook(user):
        with xlsxwriter.Workbook(tmp_path / "log.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
            chart = book.add_chart({"type": "line"})
            chart.add_series({"values": "=March!$B$4:$B$4"})
            book.add_chartsheet("Trend").set_chart(chart)
            sheet = book.add_worksheet("March")
            sheet.write_row("B3", HEADER.split(","))
            sheet.write_row("B4", [user, "007", datetime.datetime(2024, 3, 1, 10)])
            book.add_worksheet("April")
        return tmp_path / "log.xlsx"

    table, rows = read(workbook(123456789012345))
    assert rows == [("123456789012345", "007", 1709287200000, "", None)]
    assert "only the sheet 'March' is read, of 2" in table.summary()
    with pytest.raises(UserError, match="lost digits"):
        read(workbook(1234567890123456789))


@pytest.mark.parametrize(
    "row",
    [
        "2,2,1709287200,2",
        "2,2,it's \\ soon,1",
        "2,2,0,1",
        "1.23457E+11,2,1709287200,1",
        f'2,"{"é" * 99}",1709287200,1',
    ],
)
def test_a_refused_cell_is_shown_with_its_file_and_line(read, tmp_path, row):
    start = 'An export\nuser_id,item_id,timestamp,label,note\n2,2,1709287200,0,"two\nlines"\n\n'
    (tmp_path / "parts").mkdir()
    for name, last in (("a.csv", ""), ("b.csv", row)):
        (tmp_path / "parts" / name).write_text(start + last, encoding="utf-8")
    with pytest.raises(UserError, match=r"b\.csv: in line 6, the "):
        read(tmp_path / "parts")

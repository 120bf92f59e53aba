"""Turn the usual spellings of a time into milliseconds since the epoch, in SQL."""

from datetime import UTC, datetime

from penchant.errors import UserError
from penchant.files.database import Database, has_row, literal, one_row, rewrite
from penchant.files.reading.layout import DATE_ORDERS
from penchant.files.reading.messages import SHOWN, BadCell
from penchant.records.timestamps import now_ms

ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
ISO_ZONE = r"[+-]\d\d(:?\d\d)?| [A-Z]\w+/[\w/+-]+"  # no abbreviations: CST and IST each name several zones
SECONDS_END = 10**11  # as seconds the year 5138, as milliseconds 1973

CLOCK = (
    r"((?:t|\b)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:([+-])(\d\d?):?(\d\d)?\b)?)"
)
CLOCK_PARTS = ["whole", "hour", "minute", "second", "half", "sign", "zone_hour", "zone_minute"]
FILLER = r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|at)\b|\(.*\)"
# Two-digit years come first, because %Y would take 24 for the first century.
NAMED_MONTHS = [f"{day} {year}" for year in ("%y", "%Y") for day in ("%d %b", "%d %B", "%b %d", "%B %d")]
NUMBERED_MONTHS = {"dmy": ["%d %m %y", "%d %m %Y"], "mdy": ["%m %d %y", "%m %d %Y"], "ymd": ["%y %m %d"]}
# An offset says all, so the name of a zone after it is dropped: +01:00[Europe/Paris], or -0400 EDT.
NAMED_OFFSET = (
    r"(:\d\d(?:[.,]\d+)?\s*(?:[ap]m\s*)?(?:z|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?))"
    r"(?:\s*\[.*\]|\s+[a-z]{3}[\w/+-]*|\s+[+-]\d+)$"
)
# Digits are dates if a whole column is like them. Each way to write the day has its pattern and its order.
YEAR, MONTH, DAY = r"(19[7-9]\d|20\d\d)", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
DIGIT_DAYS = {
    "%Y%m%d": (YEAR + MONTH + DAY, None),  # the only one that needs no --date-order
    "%d%m%Y": (DAY + MONTH + YEAR, "dmy"),
    "%m%d%Y": (MONTH + DAY + YEAR, "mdy"),
    "%y%m%d": (r"\d\d" + MONTH + DAY, "ymd"),
    "%d%m%y": (DAY + MONTH + r"\d\d", "dmy"),
    "%m%d%y": (MONTH + DAY + r"\d\d", "mdy"),
    "%Y%m": (YEAR + MONTH, "ymd"),
}
DIGIT_CLOCKS = {0: "", 2: "%H", 4: "%H%M", 6: "%H%M%S", 9: "%H%M%S%g"}  # by their length
# A spreadsheet's days, from 2001 to 2036. As epoch seconds, these are four hours of 1 January 1970.
SHEET_DAY = r"(3[7-9]|4\d)\d{3}(\.\d+)?"
SURE_TIMES = (3 * 10**11, 197 * 10**10)  # 1979 to 2032: read as epoch numbers, the dates above fall outside
LONGEST_GAP = 10 * 365 * 86_400_000  # between a time outside those and the nearest of the rest
DUMPED = r"(\.\d{3}Z|\+00)$"  # how a dump spells a time. It holds whatever the store held


def plain_time(text: str) -> str:
    """SQL for epoch numbers and ISO 8601, which cover most logs. Anything else gives NULL."""
    whole = f"TRY_CAST({text} AS BIGINT)"
    return f"""CASE
        WHEN {text} NOT LIKE '____-%' THEN CASE
            WHEN {whole}::VARCHAR = {text} THEN {_epoch(whole)}
            WHEN regexp_full_match({text}, '-?\\d{{1,19}}(\\.\\d*)?')
                THEN {_epoch(f"{text}::DECIMAL(38, 9)")}
            WHEN regexp_full_match({text}, '\\d\\.\\d+E\\d\\d?')  -- Java's; a spreadsheet's E+ is rounded
                THEN {_epoch(f"TRY_CAST({text} AS DECIMAL(38, 9))")} END
        WHEN regexp_full_match({text}, '{ISO}Z?') THEN {milliseconds(f"TRY_CAST({text} AS TIMESTAMP)")}
        WHEN regexp_full_match({text}, '{ISO}({ISO_ZONE})')
            THEN {milliseconds(f"TRY_CAST({text} AS TIMESTAMPTZ)")}
    END"""


def milliseconds(moment: str) -> str:
    """Every spelling is cut off at the millisecond. `epoch_ms` would round."""
    return f"epoch_us({moment}) // 1000"


def _epoch(number: str) -> str:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size.

    A fraction is first rounded to the microsecond, below which a float holds only noise.
    """
    return f"""CASE
        WHEN {number} BETWEEN -{SECONDS_END - 1} AND {SECONDS_END - 1}
            THEN ({number} * 1000000)::BIGINT // 1000
        WHEN {number} BETWEEN -{SECONDS_END * 10**3} AND {SECONDS_END * 10**3}
            THEN ({number} * 1000)::BIGINT // 1000
        WHEN {number} BETWEEN 0 AND {SECONDS_END * 10**6} THEN {number}::BIGINT // 1000
        WHEN {number} > 0 THEN TRY_CAST({number} AS BIGINT) // 1000000 END"""


def doubtful(timestamp: str) -> str:
    """SQL that is true where `settle_times` needs the text behind `plain_time`'s answer."""
    end = min(SURE_TIMES[1], now_ms())
    return f"{timestamp} IS NULL OR {timestamp} NOT BETWEEN {SURE_TIMES[0]} AND {end}"


def settle_times(db: Database, table: str, date_order: str | None, typed: bool) -> str | None:
    """Finish `timestamp` where only the whole column tells how, from the doubtful rows' `"time text"`.

    Returns the cell of the latest time, if it was doubtful.
    """
    rows, doubts = one_row(db, f'SELECT count(*), count("time text") FROM {table}')
    latest = None
    if doubts:
        if rows == doubts:
            _read_digits(db, table, date_order)
        if has_row(db, table, "timestamp IS NULL"):
            _read_spelled(db, table, date_order)
        _refuse_strays(db, table, typed)
        (latest,) = one_row(db, f'SELECT arg_max_null("time text", timestamp) FROM {table}')
    db.execute(f'ALTER TABLE {table} DROP COLUMN "time text"')
    return latest


def _bad_time(cell: str, complaint: str) -> BadCell:
    return BadCell("timestamp", cell, f"the timestamp {cell[:SHOWN]!r} {complaint}")


def _read_digits(db: Database, table: str, date_order: str | None) -> None:
    """Read a column of numbers as dates, if it spells dates. Else they stay epoch times or positions."""
    if not has_row(db, table, f"""NOT regexp_full_match("time text", '{SHEET_DAY}')"""):
        return rewrite(db, table, '1000 * (86400 * ("time text"::DOUBLE - 25569))::BIGINT AS timestamp')
    digits = r"""regexp_extract("time text", '^(\d+)(\.0+)?$', 1)"""
    (width,) = one_row(db, f"SELECT mode(strlen({digits})) FROM (FROM {table} LIMIT 1000)")
    if width < 5:
        return None
    width += width % 2 and width != 17  # a spreadsheet drops the zero of 01032026
    digits = f"if(strlen({digits}) = {width - 1}, '0', '') || {digits}"
    readings: dict[str | None, list[tuple[float, str]]] = {}
    for day, (pattern, order) in DIGIT_DAYS.items():
        rest = width - len(day.replace("%Y", "YYYY"))
        if rest in DIGIT_CLOCKS and ("%d" in day or not rest):
            moment = f"epoch_ms(try_strptime({digits}, '{day}{DIGIT_CLOCKS[rest]}'))"
            reading = f"if(regexp_full_match({digits}, '{pattern}\\d{{{rest}}}'), {moment}, NULL)"
            # A few bad cells must not send the rest to 1970. Only a leading century makes half enough.
            (share,) = one_row(db, f"SELECT count({reading}) / count(*) FROM (FROM {table} LIMIT 10000)")
            if share >= (0.9 if order else 0.5):
                readings.setdefault(order, []).append((share, reading))
    if not readings:
        return None
    preferred = (None, "ymd") if date_order == "ymd" else (date_order, None)
    if not (fitting := [fit for order in preferred for fit in readings.get(order, ())]):
        (example,) = one_row(db, f'SELECT "time text" FROM {table} LIMIT 1')
        flags = " or ".join(f"--date-order {order}" for order in readings)
        raise UserError(
            f"the timestamps spell dates, such as {example!r}, in an unknown order. Pass {flags}."
        )
    reading = max(fitting, key=lambda fit: fit[0])[1]
    if misfit := db.execute(f'SELECT "time text" FROM {table} WHERE {reading} IS NULL LIMIT 1').fetchall():
        raise _bad_time(misfit[0][0], "is not a date like the others. Mend or remove it.")
    return rewrite(db, table, f"{reading} AS timestamp")


def _refuse_strays(db: Database, table: str, typed: bool) -> None:
    """Such as 0 or 9999-12-31 among this year's times. Positions have no gap, so they pass."""
    suspect = f"NOT regexp_matches(\"time text\", '{DUMPED}')" if typed else "true"
    for edge, outside, inner, outer in (
        (SURE_TIMES[0], "<", "max", "min"),
        (SURE_TIMES[1], ">", "min", "max"),
    ):
        stray = f"timestamp {outside} {edge}"
        cell, moment, nearest = one_row(
            db,
            f"""SELECT arg_{inner}("time text", timestamp) FILTER ({stray} AND {suspect}),
                {inner}(timestamp) FILTER ({stray}), {outer}(timestamp) FILTER (NOT {stray}) FROM {table}""",
        )
        if cell is not None and nearest is not None and abs(moment - nearest) > LONGEST_GAP:
            day = datetime.fromtimestamp(min(max(nearest // 1000, 0), 2**37), UTC).date()
            raise _bad_time(
                cell,
                f"makes no sense beside the others: the nearest is on {day} "
                f"(epoch {nearest // 1000}). Mend the wrong one, or leave it blank to skip its row.",
            )


def _read_spelled(db: Database, table: str, date_order: str | None) -> None:
    """Take the clock out of each distinct text. What is left is one of a few days, and each is read once."""
    text = """regexp_replace(replace(lower("time text"), '\u202f', ' '),
        '^(\\d{4})(\\d\\d)(\\d\\d)[t ](\\d\\d):?(\\d\\d):?(\\d\\d)', '\\1-\\2-\\3 \\4:\\5:\\6')"""
    text = f"regexp_replace({text}, '{NAMED_OFFSET}', '\\1')"
    db.execute(f"""CREATE OR REPLACE TEMP TABLE spelled AS
        WITH texts AS (
            SELECT "time text", min(rowid) AS place, {text} AS text FROM {table}
            WHERE timestamp IS NULL GROUP BY 1),
        parts AS (SELECT *, regexp_extract(text, '{CLOCK}', {CLOCK_PARTS}) AS clock FROM texts)
        SELECT "time text" AS written, place, {_clock_milliseconds()} AS since_midnight,
            if(since_midnight IS NULL, '', replace(text, clock.whole, ' ')) AS day FROM parts""")
    words = f"regexp_replace(regexp_replace(day, '{FILLER}', ' ', 'g'), '(\\d)(st|nd|rd|th)\\b', '\\1')"
    words = f"trim(regexp_replace({words}, '[\\s,./:-]+', ' ', 'g'))"
    orders = (date_order,) if date_order else DATE_ORDERS
    db.execute(f"""CREATE OR REPLACE TEMP TABLE days AS
        SELECT day, place, example, {", ".join(f"{_day(order)} AS {order}" for order in orders)} FROM (
            SELECT day, {words} AS words, min(place) AS place, arg_min(written, place) AS example
            FROM spelled GROUP BY day)""")
    order = _only_order(db, orders)
    settled = f"coalesce(timestamp, days.{order} + spelled.since_midnight)"
    db.execute(f"""CREATE OR REPLACE TABLE {table} AS
        SELECT "the log".* REPLACE ({settled} AS timestamp,
            CASE WHEN {doubtful(settled)} THEN "time text" END AS "time text")
        FROM {table} "the log" LEFT JOIN spelled ON "time text" = spelled.written
        LEFT JOIN days ON spelled.day = days.day ORDER BY "the log".rowid;
        DROP TABLE spelled; DROP TABLE days""")


def _clock_milliseconds() -> str:
    hour, minute, zone_hour, zone_minute = (
        f"coalesce(TRY_CAST(clock.{part} AS BIGINT), 0)"
        for part in ("hour", "minute", "zone_hour", "zone_minute")
    )
    second = "coalesce(TRY_CAST(replace(clock.second, ',', '.') AS DECIMAL(18, 9)), 0)"
    return f"""60000 * (
        60 * CASE WHEN clock.half = '' AND {hour} < 24 THEN {hour}
            WHEN {hour} <= 12 THEN {hour} % 12 + if(clock.half = 'p', 12, 0) END
        + {minute} - if(clock.sign = '-', -1, 1) * (60 * {zone_hour} + {zone_minute})
    ) + floor(1000 * {second})::BIGINT"""


def _day(order: str) -> str:
    formats = ", ".join(map(literal, NAMED_MONTHS + NUMBERED_MONTHS[order]))
    return f"""epoch_ms(CASE
        WHEN regexp_matches(words, '^\\d{{4}} ') THEN try_strptime(words, ['%Y %m %d', '%Y %b %d'])
        WHEN regexp_matches(words, ' (\\d\\d|\\d{{4}})$') THEN try_strptime(words, [{formats}]) END)"""


def _only_order(db: Database, orders: tuple[str, ...]) -> str:
    """The order of day, month and year that reads every date, unless another reads them differently."""

    def example(condition: str) -> str | None:
        return one_row(db, f"SELECT left(arg_min(example, place), 60) FROM days WHERE {condition}")[0]

    if unreadable := example(f"coalesce({', '.join(orders)}) IS NULL"):
        given = f" with --date-order {orders[0]}" if len(orders) == 1 else ""
        raise _bad_time(
            unreadable,
            f"cannot be read{given}. Write it in ISO 8601, such as "
            "2026-03-01T10:00:00+01:00, or as epoch seconds or milliseconds.",
        )
    misfits = {order: example(f"{order} IS NULL") for order in orders}
    fitting = [order for order in orders if misfits[order] is None]
    if not fitting:
        raise UserError(
            f"the dates are in more than one order: {misfits['dmy']!r} is not day first, and "
            f"{misfits['mdy']!r} is not month first. Write them all in one order, or in ISO 8601."
        )
    if unclear := example(" OR ".join(f"{order} != {fitting[0]}" for order in fitting)):
        flags = " or ".join(f"--date-order {order}" for order in fitting)
        raise UserError(f"the order of day and month in {unclear!r} is ambiguous. Pass {flags}.")
    return fitting[0]

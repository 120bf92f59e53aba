"""Turn the usual spellings of a time into milliseconds since the epoch, in SQL."""

from penchant.datafiles.database import Database, has_row, literal, one_row, rewrite
from penchant.datafiles.layout import DATE_ORDERS
from penchant.errors import UserError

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
# Numbers that are dates if a whole column is like them: a pattern, and SQL for the time of `{}`.
DIGIT_DATE = r"(19[7-9]\d|20\d\d)[01]\d[0-3]\d"
NUMBER_DATES = {
    DIGIT_DATE: "epoch_ms(try_strptime({}, '%Y%m%d'))",
    DIGIT_DATE + r"[0-2]\d[0-5]\d": "epoch_ms(try_strptime({}, '%Y%m%d%H%M'))",
    DIGIT_DATE + r"[0-2]\d([0-5]\d){2}": "epoch_ms(try_strptime({}, '%Y%m%d%H%M%S'))",
    # A spreadsheet's days, from 2001 to 2036. As epoch seconds, these are four hours of 1 January 1970.
    r"(3[7-9]|4\d)\d{3}(\.\d+)?": "1000 * (86400 * ({}::DOUBLE - 25569))::BIGINT",
}
SURE_TIMES = (3 * 10**11, 10**13)  # 1979 to 2286: read as epoch numbers, the dates above fall outside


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


def milliseconds(time: str) -> str:
    """Every spelling is cut off at the millisecond. `epoch_ms` would round."""
    return f"epoch_us({time}) // 1000"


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


def doubtful(time: str) -> str:
    """SQL that is true where `settle_times` needs the text behind `plain_time`'s answer."""
    return f"{time} IS NULL OR {time} NOT BETWEEN {SURE_TIMES[0]} AND {SURE_TIMES[1]}"


def settle_times(db: Database, table: str, date_order: str | None) -> None:
    """Finish `timestamp` where only the whole column tells how, from the doubtful rows' `"time text"`."""
    rows, doubts = one_row(db, f'SELECT count(*), count("time text") FROM {table}')
    for pattern, time in NUMBER_DATES.items():
        unlike = f"""NOT regexp_full_match("time text", '{pattern}')"""
        if 0 < rows == doubts and not has_row(db, table, unlike):
            rewrite(db, table, time.format('"time text"') + " AS timestamp")
    if has_row(db, table, "timestamp IS NULL"):
        _read_spelled(db, table, date_order)
    db.execute(f'ALTER TABLE {table} DROP COLUMN "time text"')


def _read_spelled(db: Database, table: str, date_order: str | None) -> None:
    """Take the clock out of each row's text. What is left is one of a few days, and each is read once."""
    text = """regexp_replace(replace(lower("time text"), '\u202f', ' '),
        '^(\\d{4})(\\d\\d)(\\d\\d)[t ](\\d\\d):?(\\d\\d):?(\\d\\d)', '\\1-\\2-\\3 \\4:\\5:\\6')"""
    db.execute(f"""CREATE OR REPLACE TEMP TABLE spelled AS
        WITH texts AS (SELECT rowid AS place, {text} AS text FROM {table} WHERE timestamp IS NULL),
        parts AS (SELECT *, regexp_extract(text, '{CLOCK}', {CLOCK_PARTS}) AS clock FROM texts)
        SELECT place, {_clock_milliseconds()} AS since_midnight,
            if(since_midnight IS NULL, '', replace(text, clock.whole, ' ')) AS day FROM parts""")
    words = f"regexp_replace(regexp_replace(day, '{FILLER}', ' ', 'g'), '(\\d)(st|nd|rd|th)\\b', '\\1')"
    words = f"trim(regexp_replace({words}, '[\\s,./:-]+', ' ', 'g'))"
    orders = (date_order,) if date_order else DATE_ORDERS
    db.execute(f"""CREATE OR REPLACE TEMP TABLE days AS
        SELECT day, place, "time text" AS example,
            {", ".join(f"{_day(order)} AS {order}" for order in orders)}
        FROM (SELECT day, {words} AS words, min(place) AS place FROM spelled GROUP BY day)
        JOIN (SELECT rowid AS place, "time text" FROM {table}) USING (place)""")
    order = _only_order(db, orders)
    db.execute(f"""CREATE OR REPLACE TABLE {table} AS
        SELECT "the log".* REPLACE (coalesce(timestamp, days.{order} + spelled.since_midnight) AS timestamp,
            NULL::VARCHAR AS "time text")
        FROM {table} "the log" LEFT JOIN spelled ON "the log".rowid = spelled.place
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
        raise UserError(
            f"the timestamp {unreadable!r} cannot be read{given}. Write it in ISO 8601, such as "
            "2026-03-01T10:00:00+01:00, or as epoch seconds or milliseconds."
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

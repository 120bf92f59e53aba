"""Turn the usual spellings of a time into milliseconds since the epoch, in SQL."""

from penchant.errors import UserError
from penchant.logs.database import Database, literal, one_row, rewrite
from penchant.logs.layout import DATE_ORDERS

ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
ISO_ZONE = r"[+-]\d\d(:?\d\d)?| [A-Z]\w+/[\w/+-]+"  # no abbreviations: CST and IST each name several zones
SECONDS_END = 10**11  # as seconds the year 5138, as milliseconds 1973

CLOCK = (
    r"(?:t|\b)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:([+-])(\d\d?):?(\d\d)?\b)?"
)
CLOCK_PARTS = ["hour", "minute", "second", "half", "sign", "zone_hour", "zone_minute"]
FILLER = r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|at)\b|\(.*\)"
# Two-digit years come first, because %Y would take 24 for the first century.
NAMED_MONTHS = [f"{day} {year}" for year in ("%y", "%Y") for day in ("%d %b", "%d %B", "%b %d", "%B %d")]
NUMBERED_MONTHS = {"dmy": ["%d %m %y", "%d %m %Y"], "mdy": ["%m %d %y", "%m %d %Y"], "ymd": ["%y %m %d"]}
DIGIT_DATES = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
SPREADSHEET_DAYS = (36_526, 54_789)  # 2000 to 2050; as epoch seconds, five hours of 1 January 1970


def plain_time(text: str) -> str:
    """SQL for epoch numbers and ISO 8601, which cover most logs. Anything else gives NULL."""
    whole = f"TRY_CAST({text} AS BIGINT)"
    return f"""CASE
        WHEN {text} NOT LIKE '____-%' THEN CASE
            WHEN {whole}::VARCHAR = {text} THEN {_epoch(whole)}
            WHEN regexp_full_match({text}, '-?\\d{{1,19}}(\\.\\d*)?')
                THEN {_epoch(f"{text}::DECIMAL(38, 9)")} END
        WHEN regexp_full_match({text}, '{ISO}Z?') THEN epoch_ms(TRY_CAST({text} AS TIMESTAMP))
        WHEN regexp_full_match({text}, '{ISO}({ISO_ZONE})') THEN epoch_ms(TRY_CAST({text} AS TIMESTAMPTZ))
    END"""


def _epoch(number: str) -> str:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    return f"""CASE WHEN {number} BETWEEN -{SECONDS_END - 1} AND {SECONDS_END - 1} THEN ({number} * 1000)::BIGINT
        WHEN {number} BETWEEN -{SECONDS_END * 10**3} AND {SECONDS_END * 10**3} THEN {number}::BIGINT
        WHEN {number} BETWEEN 0 AND {SECONDS_END * 10**6} THEN {number}::BIGINT // 1000
        WHEN {number} > 0 THEN TRY_CAST({number} AS BIGINT) // 1000000 END"""


def settle_times(db: Database, table: str, date_order: str | None) -> None:
    """Finish `timestamp` where the whole column must be seen. `"time text"` has what is still unread."""
    low, high, unread = one_row(db, f'SELECT min(timestamp), max(timestamp), count("time text") FROM {table}')
    if unread:
        _read_spelled(db, table, date_order)
    elif low is not None:
        _reread_numbers(db, table, low, high)


def _reread_numbers(db: Database, table: str, low: int, high: int) -> None:
    """Mend a column of 20260301, whose every value `plain_time` took for an epoch number."""
    for digits, spelling in DIGIT_DATES.items():
        scale = 1000 if 10**digits <= SECONDS_END else 1
        year = scale * 10 ** (digits - 4)
        date = f"epoch_ms(try_strptime((timestamp // {scale})::VARCHAR, '{spelling}'))"
        in_range = 1970 * year <= low and high < 2100 * year
        if in_range and one_row(db, f"SELECT count({date}) = count(*) FROM {table}")[0]:
            rewrite(db, table, f"{date} AS timestamp")
    if SPREADSHEET_DAYS[0] * 1000 <= low and high <= SPREADSHEET_DAYS[1] * 1000:
        raise UserError(
            f"timestamps such as {low / 1000:g} look like a spreadsheet's day numbers, not epoch seconds. "
            "Format the column as dates, or write it in ISO 8601, and export it again."
        )


def _read_spelled(db: Database, table: str, date_order: str | None) -> None:
    text = """regexp_replace(replace(lower("time text"), '\u202f', ' '),
        '^(\\d{4})(\\d\\d)(\\d\\d)[t ](\\d\\d):?(\\d\\d):?(\\d\\d)', '\\1-\\2-\\3 \\4:\\5:\\6')"""
    words = f"regexp_replace(regexp_replace(text, '{CLOCK}', ' '), '{FILLER}', ' ', 'g')"
    words = f"regexp_replace({words}, '(\\d)(st|nd|rd|th)\\b', '\\1')"
    db.execute(f"""CREATE OR REPLACE TEMP TABLE spelled AS
        WITH texts AS (SELECT DISTINCT "time text" FROM {table} WHERE "time text" IS NOT NULL),
        lowered AS (SELECT *, {text} AS text FROM texts),
        parts AS (SELECT *, regexp_extract(text, '{CLOCK}', {CLOCK_PARTS}) AS clock FROM lowered)
        SELECT "time text", trim(regexp_replace({words}, '[\\s,./:-]+', ' ', 'g')) AS day,
            {_clock_milliseconds()} AS clock FROM parts""")
    orders = (date_order,) if date_order else DATE_ORDERS
    db.execute(f"""CREATE OR REPLACE TEMP TABLE days AS
        SELECT day, min("time text") AS example, {", ".join(f"{_day(order)} AS {order}" for order in orders)}
        FROM (SELECT "time text", CASE WHEN clock IS NOT NULL THEN day END AS day FROM spelled) GROUP BY day""")
    order = _only_order(db, orders)
    db.execute(f"""CREATE OR REPLACE TABLE {table} AS
        SELECT events.* REPLACE (coalesce(timestamp, {order} + clock) AS timestamp)
        FROM {table} events LEFT JOIN spelled USING ("time text") LEFT JOIN days ON spelled.day = days.day
        ORDER BY events.rowid;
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
    return f"""epoch_ms(CASE WHEN regexp_matches(day, '^\\d{{4}} ') THEN try_strptime(day, ['%Y %m %d', '%Y %b %d'])
        WHEN regexp_matches(day, ' (\\d\\d|\\d{{4}})$') THEN try_strptime(day, [{formats}]) END)"""


def _only_order(db: Database, orders: tuple[str, ...]) -> str:
    """The order of day, month and year that reads every date, unless another reads them differently."""

    def example(condition: str) -> str | None:
        return one_row(db, f"SELECT left(min(example), 60) FROM days WHERE {condition}")[0]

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

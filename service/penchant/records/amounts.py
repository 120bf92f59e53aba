"""Numbers as people write them, such as `$1,299.00` and `1 299,00 €`, from a file or a request."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from penchant.errors import UserError

DASHES = ("-", "--", "\u2013", "\u2014", "\u2212")  # what a spreadsheet shows for a missing number
CODES = "USD EUR GBP JPY CNY RMB INR CHF CAD AUD NZD BRL MXN SEK NOK DKK PLN CZK HUF RUB TRY KRW ZAR SGD HKD"
CURRENCY = "|".join(["[A-Z]{0,2}[$]", "[€£¥￥₹₽₩₺₪₫฿₴₦₱円元]", r"kr\.?|Rs\.?|zł|Kč|Ft", *CODES.split()])
SIGNS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£"}
POINT_CURRENCIES = ("$", "£", "¥", "￥", "₹")  # $1,299 is never a dollar and a bit
SPACES = " \u00a0\u202f\u2009"
# DuckDB reads this pattern too.
WRITTEN = (
    f"([-+\u2212(]?)({CURRENCY})?[{SPACES}]?([-\u2212]?)"
    f"([0-9.,](?:[0-9.,'\u2019{SPACES}]{{0,40}}[0-9])?)(?:[.,]-)?[{SPACES}]?({CURRENCY})?([)]?)"
)
PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _digits(decimal: str, thousands: str) -> re.Pattern[str]:
    mark = f"[{thousands}'\u2019{SPACES}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+{mark}\d{{3}}"  # the latter in India
    return re.compile(rf"({grouped}|\d*)(?:[{decimal}](\d+))?")


DIGITS = {"point": _digits(".", ","), "comma": _digits(",", ".")}


class Amount(NamedTuple):
    readings: Mapping[str, str]  # the plain number, under each decimal mark that fits
    currency: str = ""


def read_amount(text: str) -> Amount:
    written = re.fullmatch(WRITTEN, text)
    if not written or (written[1] == "(") != (written[6] == ")"):
        return Amount(dict.fromkeys(DIGITS, text) if PLAIN.fullmatch(text) else {})
    opening, before, minus, digits, after, _ = written.groups("")
    sign = "-" if minus or opening not in ("", "+") else ""
    readings = {}
    for mark, pattern in DIGITS.items():
        if parts := pattern.fullmatch(digits):
            whole = re.sub(r"\D", "", parts[1]) or "0"
            readings[mark] = f"{sign}{whole}.{parts[2]}" if parts[2] else sign + whole
    if before in POINT_CURRENCIES and "," in digits and "point" in readings:
        readings = {"point": readings["point"]}
    return Amount(readings, SIGNS.get(before or after, before or after))


def plain_number(text: str) -> str:
    """A value that stands alone, with no column to show its decimal mark. A dash gives a blank."""
    if PLAIN.fullmatch(text):
        return text
    if not text or text in DASHES:
        return ""
    readings = sorted(set(read_amount(text).readings.values()))
    if len(readings) != 1:
        fault = f"could be {' or '.join(readings)}" if readings else "cannot be read as a number"
        raise UserError(f"{text[:60]!r} {fault}. Send a plain number, such as 1299.5")
    return readings[0]

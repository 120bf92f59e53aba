"""Which of a file's columns is which: the user's flags, the well-known layouts, and our own names."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from penchant.errors import UserError
from penchant.records.names import column_name

DATE_ORDERS = ("dmy", "mdy", "ymd")
BLANK_LABELS = ("0", "skip")
DECIMAL_MARKS = ("point", "comma")
LIKE_DATA = re.compile(r"-?[\d.]+|\d+[-/.]\d+[-/.]\d+.*")  # a cell that is a number or a date


@dataclass(frozen=True)
class Kind:
    """What a file lists."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()  # must be in one of these files once --column names them
    guests: tuple[str, ...] = ()  # may be in this file, or in another one that shares its flags


FACTS = ("position", "value", "request_id")
FLAGGED_ONLY = ("order", "clicked")  # a column that is just called `order` orders nothing
EVENTS = Kind(
    "events", ("user_id", "item_id", "timestamp"), ("behavior", "label"), ("category", "title", *FACTS)
)
ITEMS = Kind("items", ("item_id",), ("category", "title", "available"))
USERS = Kind("users", ("user_id",))
OUR_NAMES = EVENTS.required + EVENTS.optional + ITEMS.optional + FACTS + FLAGGED_ONLY


@dataclass(frozen=True)
class Preset:
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by our name, best first
    headerless: Mapping[Kind, tuple[str, ...]] = field(default_factory=dict)
    encodings: Mapping[str, str] = field(default_factory=dict)  # by suffix
    typed_header: bool = False  # `name:type`, before the cells
    quoted: bool = True  # false where a quote is a character like any other
    clicks: tuple[str, ...] = ()  # behaviours that are clicks, beside the usual ones
    date_order: str | None = None


PRESETS = {
    "movielens": Preset(
        spellings={"item_id": ("movieId",), "category": ("genres",)},
        headerless={
            EVENTS: ("user_id", "item_id", "rating", "timestamp"),
            ITEMS: ("item_id", "title", "category"),
            USERS: ("user_id", "gender", "age", "occupation", "zip_code"),
        },
        encodings={".dat": "latin-1"},
    ),
    "amazon": Preset(
        spellings={
            "user_id": ("reviewerID",),
            "item_id": ("parent_asin", "asin"),
            "timestamp": ("unixReviewTime",),
            "category": ("categories",),
        }
    ),
    "taobao": Preset(
        spellings={"category": ("category_id",), "behavior": ("behavior_type",)},
        headerless={EVENTS: ("user_id", "item_id", "category", "behavior", "timestamp")},
        clicks=("pv",),
    ),
    "recbole": Preset(
        spellings={"category": ("class", "genre", "categories"), "title": ("movie_title",)},
        typed_header=True,
        quoted=False,
    ),
    "mind": Preset(
        headerless={
            EVENTS: ("request_id", "user_id", "timestamp", "", "item_id"),
            ITEMS: ("item_id", "category", "subcategory", "title", "abstract", "url", "", ""),
        },
        quoted=False,
        date_order="mdy",
    ),
    "metarank": Preset(spellings={"category": ("categories", "genres")}),
}


def letters(text: str) -> str:
    """What `user_id`, `User ID` and `userId` have in common."""
    return column_name(text).replace("_", "").replace("behaviour", "behavior")


@dataclass(frozen=True)
class Layout:
    """How to read the user's files."""

    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # our name -> the file's name
    encoding: str | None = None
    date_order: str | None = None
    item_columns: Mapping[str, str] = field(default_factory=dict)  # for the items alone, over `columns`
    user_columns: Mapping[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()
    no_header: bool = False
    decimal_mark: str | None = None
    shown: Sequence[str] = ()  # the behaviours whose rows are impressions
    blank_labels: str | None = None
    per_item: Sequence[str] = ()  # further columns whose lists go along with a row's list of items

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, tuple(PRESETS))
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        _check_choice("--decimal-mark", self.decimal_mark, DECIMAL_MARKS)
        _check_choice("--blank-labels", self.blank_labels, BLANK_LABELS)
        for flag, columns, names in (
            ("--column", self.columns, OUR_NAMES),
            ("--item-column", self.item_columns, ITEMS.required + ITEMS.optional),
            ("--user-column", self.user_columns, USERS.required),
        ):
            for name in columns:
                _check_choice(f"the name before = in {flag}", name, names)
        try:
            " ".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is not known. Try utf-8, cp1252, latin-1 or utf-16."
            ) from None

    @property
    def preset(self) -> Preset:
        return PRESETS[self.format] if self.format else Preset()

    @property
    def lists_pages(self) -> bool:
        """Whether a row is a whole page."""
        return "clicked" in self.columns or self.format == "mind"

    def of(self, kind: Kind) -> "Layout":
        """For a file of items or of users."""
        return replace(self, columns={**self.columns, **self._own_columns(kind)})

    def _own_columns(self, kind: Kind) -> Mapping[str, str]:
        return {ITEMS: self.item_columns, USERS: self.user_columns}.get(kind, {})

    def flagged(self, kind: Kind) -> tuple[str, ...]:
        """The optional names that a flag asks for."""
        optional = (*kind.optional, *FACTS, *FLAGGED_ONLY) if kind is EVENTS else kind.optional
        return tuple(name for name in optional if name in self.columns)

    def ignores(self, name: str) -> bool:
        return letters(name) in map(letters, self.ignored)

    def encoding_of(self, suffixes: Sequence[str]) -> str:
        preset = next((self.preset.encodings[s] for s in suffixes if s in self.preset.encodings), "utf-8")
        return codecs.lookup(self.encoding or preset).name

    def find(self, header: Sequence[str], kind: Kind) -> dict[str, list[int]]:
        """For each of our names that `header` holds, the positions that answer to it."""
        present = ["" if self.ignores(name) else letters(name) for name in header]
        claimed = {letters(theirs) for ours, theirs in self.columns.items() if ours != "order"}
        found = {}
        for name in kind.required + kind.optional + kind.guests + self.flagged(kind):
            usual = map(letters, (name, *self.preset.spellings.get(name, ())))
            spellings = [spelling for spelling in usual if spelling not in claimed]
            if name in self.columns:
                # One set of flags serves every file, and a catalogue may already use our name for its ids.
                shared = kind is not EVENTS and name in kind.required
                shared = shared and name not in self._own_columns(kind)
                spellings = [letters(self.columns[name]), *(spellings if shared else ())]
            if spelling := next((s for s in spellings if s in present), None):
                found[name] = [at for at, other in enumerate(present) if other == spelling]
        return found

    def positions(self, header: Sequence[str], kind: Kind) -> dict[str, int]:
        """Where each column is: ours first, then the others under normalised, distinct names."""
        found = self.find(header, kind)
        for name in kind.required + tuple(name for name in self.flagged(kind) if name in FLAGGED_ONLY):
            if name not in found:
                raise UserError(self.missing(name, header, kind))
        for name, places in found.items():
            if len(places) > 1:
                twins = " and ".join(repr(header[at]) for at in places)
                raise UserError(f"the columns {twins} could each be {name}. Rename or remove all but one.")
        positions = {name: at for name, (at,) in found.items()}
        ours = set(positions.values())
        for at, name in enumerate(map(column_name, header)):
            if name and at not in ours and not self.ignores(name):
                while name in positions or name in (*kind.required, *kind.optional, "rowid"):  # DuckDB's own
                    name += "_2"
                positions[name] = at
        return positions

    def missing(self, name: str, header: Sequence[str], kind: Kind) -> str:
        found = ", ".join(repr(column[:40]) for column in header[:40]) + (", ..." if header[40:] else "")
        flag = "--column" if kind is EVENTS else f"--{kind.name[:-1]}-column"
        if not self.no_header and any(map(LIKE_DATA.fullmatch, header)) and len(self.find(header, kind)) < 2:
            return (
                f"there seems to be no header: the first row is {found}. Pass --no-header and number the "
                f"columns, as in {flag} {name}=1, or pass --format {'|'.join(PRESETS)}."
            )
        if name in self.columns:
            own = kind is EVENTS or name in self._own_columns(kind)
            return (
                f"there is no column {self.columns[name]!r} for {flag if own else '--column'} {name}. "
                f"The columns are {found}."
                + ("" if own else f" For this file alone, pass {flag} {name}=NAME.")
            )
        return (
            f"there is no {name} column. The columns are {found}. Name the right one with "
            f"{flag} {name}=NAME, or a well-known layout with --format {'|'.join(PRESETS)}."
        )


def _check_choice(flag: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")

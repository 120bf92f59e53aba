"""Which of a file's columns is which: the user's flags, the well-known layouts, and our own names."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from penchant.errors import UserError
from penchant.names import column_name

DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class Kind:
    """What a file lists."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()  # must be in this file once --column names them
    guests: tuple[str, ...] = ()  # may be in this file, or in another one that shares its flags


EVENTS = Kind("events", ("user_id", "item_id", "timestamp"), ("behavior", "label"), ("category", "title"))
ITEMS = Kind("items", ("item_id",), ("category", "title", "available"))
USERS = Kind("users", ("user_id",))
OUR_NAMES = EVENTS.required + EVENTS.optional + ITEMS.optional


@dataclass(frozen=True)
class Preset:
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by our name, best first
    headerless: Mapping[Kind, tuple[str, ...]] = field(default_factory=dict)
    encodings: Mapping[str, str] = field(default_factory=dict)  # by suffix
    typed_header: bool = False  # `name:type`, over cells that are never quoted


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
    ),
    "recbole": Preset(
        spellings={"category": ("class", "genre", "categories"), "title": ("movie_title",)},
        typed_header=True,
    ),
}


def _letters(text: str) -> str:
    """What `user_id`, `User ID` and `userId` have in common."""
    return column_name(text).replace("_", "").replace("behaviour", "behavior")


@dataclass(frozen=True)
class Layout:
    """How to read the user's files."""

    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # our name -> the file's name
    encoding: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, tuple(PRESETS))
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        for name in self.columns:
            _check_choice("the name before = in --column", name, OUR_NAMES)
        try:
            " ".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is not known. Try utf-8, cp1252, latin-1 or utf-16."
            ) from None

    @property
    def preset(self) -> Preset:
        return PRESETS[self.format] if self.format else Preset()

    def encoding_of(self, suffixes: Sequence[str]) -> str:
        preset = next((self.preset.encodings[s] for s in suffixes if s in self.preset.encodings), "utf-8")
        return codecs.lookup(self.encoding or preset).name

    def find(self, header: Sequence[str], kind: Kind) -> dict[str, list[int]]:
        """For each of our names that `header` holds, the positions that answer to it."""
        letters = [_letters(name) for name in header]
        claimed = {_letters(name) for name in self.columns.values()}
        found = {}
        for name in kind.required + kind.optional + kind.guests:
            usual = map(_letters, (name, *self.preset.spellings.get(name, ())))
            spellings = [spelling for spelling in usual if spelling not in claimed]
            if name in self.columns:
                # One set of flags serves every file, and a catalogue may already use our name for its ids.
                shared = kind is not EVENTS and name in kind.required
                spellings = [_letters(self.columns[name]), *(spellings if shared else ())]
            if spelling := next((s for s in spellings if s in letters), None):
                found[name] = [at for at, other in enumerate(letters) if other == spelling]
        return found

    def positions(self, header: Sequence[str], kind: Kind) -> dict[str, int]:
        """Where each column is: ours first, then the others under normalised, distinct names."""
        found = self.find(header, kind)
        for name in kind.required + tuple(name for name in kind.optional if name in self.columns):
            if name not in found:
                raise UserError(self._missing(name, header))
        for name, places in found.items():
            if len(places) > 1:
                twins = " and ".join(repr(header[at]) for at in places)
                raise UserError(f"the columns {twins} could each be {name}. Rename or remove all but one.")
        positions = {name: at for name, (at,) in found.items()}
        ours = set(positions.values())
        for at, name in enumerate(map(column_name, header)):
            if name and at not in ours:
                while name in positions or name in (*kind.required, *kind.optional, "rowid"):  # DuckDB's own
                    name += "_2"
                positions[name] = at
        return positions

    def _missing(self, name: str, header: Sequence[str]) -> str:
        found = ", ".join(repr(column[:40]) for column in header[:40]) + (", ..." if header[40:] else "")
        if name in self.columns:
            return f"there is no column {self.columns[name]!r} for --column {name}. The columns are {found}."
        return (
            f"there is no {name} column. The columns are {found}. Name the right one with "
            f"--column {name}=NAME, or a well-known layout with --format {'|'.join(PRESETS)}."
        )


def _check_choice(flag: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")

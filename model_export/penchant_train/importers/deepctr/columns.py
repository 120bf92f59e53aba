"""A model's feature columns: what each one holds, and where the network reads it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from penchant.bundles.features import MOST_VALUES, Feature, FeatureKind, spelling
from penchant.errors import UserError
from penchant.records.names import column_name

# Values in row order, with None for a row that has none; or each value's row.
Codes = Iterable[Any] | Mapping[Any, int]


@dataclass(eq=False)
class Field:
    """A sparse column, or one number of a dense one."""

    name: str
    kind: FeatureKind
    inputs: range  # its places in a row of the source's input
    table: Tensor  # [rows, width]; for a number, [[1]]
    head: Tensor  # [head's first layer, width], the weights that read it
    rows: dict[str, int] = field(default_factory=dict)
    encoded: bool = False  # `rows` came from the user, and are not just the row numbers
    length_input: int | None = None  # where the source takes the number of its values
    past: "Field | None" = None  # the matching `hist_` column

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def attribute(self) -> str:
        """Its name as files and requests are read: `Device Type` is `device_type`."""
        return column_name(self.name)

    @property
    def feature(self) -> Feature:
        return Feature(self.attribute, self.kind, tuple(map(spelling, self.rows)))


@dataclass
class Columns:
    fields: list[Field]  # all but the histories
    query: list[Field]  # those with a history, in the order in which a candidate's vector joins them
    keys: list[Field]  # the same, in the order of a history step's vector
    interest: Tensor  # [head's first layer, D], the weights that read the interest
    steps: int
    length_input: int


def read_columns(model: Any, kind: str, head: Tensor, vocabularies: Mapping[str, Codes]) -> Columns:
    """head: the first weight of the model's last network."""
    sparse, dense, sequences = (
        [column for column in model.dnn_feature_columns if type(column).__name__ == name]
        for name in ("SparseFeat", "DenseFeat", "VarLenSparseFeat")
    )
    with_past = model.item_features if kind == "dien" else model.history_feature_list
    histories = [column for column in sequences if column.name in [f"hist_{name}" for name in with_past]]
    paired = [column for column in sparse if column.name in with_past]
    if {f"hist_{column.name}" for column in paired} != {column.name for column in histories}:
        raise UserError("history_feature_list: each name needs a SparseFeat and a hist_ column to match")
    # DIEN ignores further sequences, such as the auxiliary loss's negatives.
    pooled = [] if kind == "dien" else [column for column in sequences if column not in histories]
    length = _length_column(histories, sequences)
    for column in pooled:
        _check_pooled(column, length)

    embedded, numbers = _by_group(sparse) + pooled, sum(column.dimension for column in dense)
    width = sum(column.embedding_dim for column in histories)
    if kind == "dien":
        interest, head = head[:, :width], head[:, width:]
    else:
        head, interest, rest = head.split([head.shape[1] - width - numbers, width, numbers], 1)
        head = torch.cat([head, rest], 1)
    weights = iter(head.split([column.embedding_dim for column in embedded] + [1] * numbers, 1))

    fields = [_sparse_field(model, column, next(weights)) for column in embedded]
    for column in dense:
        for at, place in enumerate(range(*model.feature_index[column.name])):
            name = f"{column.name}_{at}" if column.dimension > 1 else column.name
            fields.append(Field(name, "linear", range(place, place + 1), torch.ones(1, 1), next(weights)))
    _check_names(fields)
    named = {one.name: one for one in fields}
    query = [named[column.name] for column in _by_group(paired)]
    keys = []
    for column in _by_group(histories):
        keys.append(named[column.name.removeprefix("hist_")])
        keys[-1].past = _sparse_field(model, column, interest[:, :0])
    _number_rows([one for one in fields if one.kind != "linear"], vocabularies)
    return Columns(fields, query, keys, interest, histories[0].maxlen, model.feature_index[length][0])


def _check_names(fields: Sequence[Field]) -> None:
    first: dict[str, Field] = {}
    for one in fields:
        if first.setdefault(one.attribute, one) is not one:
            raise UserError(
                f"the columns {first[one.attribute].name!r} and {one.name!r} are both {one.attribute!r} "
                "in files and requests. Rename one in the model"
            )


def _by_group(columns: Sequence[Any]) -> list[Any]:
    """The library joins embeddings group by group, with the groups in order of first appearance."""
    groups = [column.group_name for column in columns]
    return sorted(columns, key=lambda column: groups.index(column.group_name))


def _length_column(histories: Sequence[Any], sequences: Sequence[Any]) -> str:
    """The library takes the history's length from the first sequence that names one."""
    length = next((column.length_name for column in sequences if column.length_name), None)
    if length is None or length not in [column.length_name for column in histories]:
        raise UserError("length_name: the first VarLenSparseFeat that has one must be a hist_ column")
    return length


def _check_pooled(column: Any, history_length: str) -> None:
    if column.length_name == history_length:
        raise UserError(
            f"the column {column.name} follows the history, and is not in history_feature_list. "
            "Penchant's histories hold items and their attributes only: train without this column"
        )
    if column.combiner != "mean" or column.maxlen > MOST_VALUES:
        raise UserError(
            f"the column {column.name}, with combiner={column.combiner!r} and maxlen={column.maxlen}, cannot "
            f"be imported. Train with combiner='mean' and a maxlen of at most {MOST_VALUES}"
        )


def _sparse_field(model: Any, column: Any, head: Tensor) -> Field:
    length = getattr(column, "length_name", None)
    return Field(
        column.name,
        "multi" if hasattr(column, "maxlen") else "categorical",
        range(*model.feature_index[column.name]),
        model.embedding_dict[column.embedding_name].weight.cpu(),
        head,
        length_input=model.feature_index[length][0] if length else None,
    )


def _number_rows(fields: Sequence[Field], vocabularies: Mapping[str, Codes]) -> None:
    names = [one.name for one in fields]
    if unknown := [name for name in vocabularies if name not in names]:
        raise UserError(f"vocabularies: {unknown[0]!r} is none of the sparse columns {', '.join(names)}")
    for one in fields:
        size = min(len(one.table), len((one.past or one).table))
        one.encoded = one.name in vocabularies
        one.rows = _rows(one.name, vocabularies[one.name] if one.encoded else range(size), size)
        if one.kind == "multi":
            padding = 0 if one.length_input is None else None  # the library masks row 0 in this case
            one.rows = {value: row for value, row in one.rows.items() if value and row != padding}
        if not one.rows:
            raise UserError(f"vocabularies[{one.name!r}] names no row. Give the column's values")


def _rows(name: str, codes: Codes, size: int) -> dict[str, int]:
    what = f"vocabularies[{name!r}]"
    if isinstance(codes, Mapping):
        pairs = list(codes.items())
    elif isinstance(codes, str | set) or not isinstance(codes, Iterable):
        raise UserError(f"{what} is a {type(codes).__name__}. Give a dict from value to row, or a list")
    else:
        pairs = [(value, row) for row, value in enumerate(codes)]
        if len(pairs) != size:  # the spare rows could come first or last
            raise UserError(
                f"{what} lists {len(pairs):,} values for {size:,} rows. Put None for each row without a "
                "value, as in [None, *encoder.classes_] where row 0 is padding, or give a dict of rows"
            )
    rows: dict[str, int] = {}
    for value, row in pairs:
        if not isinstance(row, Integral) or not 0 <= int(row) < size:
            raise UserError(f"{what} maps {value!r} to {row!r}, and the rows are 0 to {size - 1}")
        text = _text(value)
        if value is not None and rows.setdefault(text, int(row)) != row:
            raise UserError(f"{what} has {text!r} at rows {rows[text]} and {row}. Give each value one row")
    return rows


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    return "" if value != value else spelling(value)  # NaN is a dataframe's blank

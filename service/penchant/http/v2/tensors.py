"""An inference request, from its bytes to lists of ids and of features' values."""

import math
import struct
from collections.abc import Collection
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field

from penchant.http.auth import Headers
from penchant.http.bodies import media_type, not_json
from penchant.http.schemas import Body, parse
from penchant.http.values import Named, check_length
from penchant.records.history import MAX_ID_BYTES
from penchant.records.ids import check_ids
from penchant.records.item_values import LONGEST_TEXT, MOST_FEATURES
from penchant.serving.refusals import Refusal
from penchant.serving.settings import Settings

HEADER_LENGTH = "inference-header-content-length"
# Tritonclient sends no type. A foreign page can do the same, but its browser then sends an Origin, which
# the guard refuses. The types of HTML forms are refused as well, as they are under /v1.
CONTENT_TYPES = (b"", b"application/json", b"application/octet-stream")
LENGTH = struct.Struct("<I")
IDS = ("user_id", "item_ids", "history")
FEATURE = "features."  # the input `features.bid` is the candidates' feature `bid`
NUMBERS = {"INT64": "<i8", "FP32": "<f4", "FP64": "<f8"}
MOST_OUTPUTS = 32
FEW_IDS = 40  # up to here a loop beats the fixed cost of NumPy

Size = Annotated[int, Field(ge=0, lt=2**31)]


def _unsupported(value: Any) -> None:
    if value:
        raise ValueError("this extension is not supported. Leave the parameter out")


def _known_input(name: str) -> str:
    if name not in IDS and not name.startswith(FEATURE):
        raise ValueError(f"an input is {', '.join(IDS)} or {FEATURE}NAME")
    return name


class TensorParameters(Body):
    """Clients add hints of their own, which are ignored. Those that would change the meaning are refused."""

    model_config = ConfigDict(extra="ignore")

    binary_data_size: Size | None = None  # of an input
    binary_data: bool | None = None  # of an output
    shared_memory_region: Annotated[Any, AfterValidator(_unsupported)] = None
    classification: Annotated[Any, AfterValidator(_unsupported)] = None


class InputTensor(Body):
    name: Annotated[str, Field(max_length=LONGEST_TEXT), AfterValidator(_known_input)]
    shape: list[Size] = Field(max_length=2, fail_fast=True)
    datatype: Literal["BYTES", "INT64", "FP32", "FP64"]
    parameters: TensorParameters | None = None
    data: Any = None


class OutputTensor(Body):
    name: str = Field(max_length=LONGEST_TEXT)
    parameters: TensorParameters | None = None


class InferRequest(Body):
    id: str | None = Field(None, max_length=1024)
    model_name: str | None = None  # KServe's client repeats the path's
    parameters: Named | None = None
    inputs: list[InputTensor] = Field(max_length=len(IDS) + MOST_FEATURES, fail_fast=True)
    outputs: list[OutputTensor] | None = Field(None, max_length=MOST_OUTPUTS, fail_fast=True)

    def wanted(self, offered: Collection[str]) -> dict[str, bool]:
        """The outputs that were named, or else all, and for each whether to send it as bytes."""
        is_binary = bool(self.parameters and self.parameters.get("binary_data_output"))
        wanted = {} if self.outputs else dict.fromkeys(offered, is_binary)
        for output in self.outputs or ():
            if output.name not in offered:
                raise Refusal("invalid", f"outputs: this model gives only {', '.join(offered)}")
            own = output.parameters.binary_data if output.parameters else None
            wanted[output.name] = is_binary if own is None else own
        return wanted


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = definitions[schema["$ref"]] if "$ref" in schema else schema
    return {key: _inlined(part, definitions) for key, part in schema.items()}


# FastAPI cannot derive it: binary tensors may follow the JSON, so the routes read the body themselves.
_SCHEMA = InferRequest.model_json_schema(ref_template="{model}")
_JSON = {"schema": _inlined(_SCHEMA, _SCHEMA.pop("$defs"))}
INFER_BODY = {"requestBody": {"required": True, "content": {"application/json": _JSON}}}


def read_request(
    body: bytes, headers: Headers, settings: Settings
) -> tuple[InferRequest, dict[str, list[Any]]]:
    """The request, and the values in each of its inputs."""
    if media_type(headers) not in CONTENT_TYPES:
        raise not_json()
    position = _json_length(headers, len(body))
    request = parse(InferRequest, body[:position])
    inputs: dict[str, list[Any]] = {}
    for tensor in request.inputs:
        if tensor.name in inputs:
            raise Refusal("invalid", f"inputs: {tensor.name} is there twice. Send it once")
        raw = None
        if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
            raw, position = body[position : position + size], position + size
        try:
            inputs[tensor.name] = _values(tensor, raw, settings)
        except ValueError as error:
            raise Refusal("invalid", f"{tensor.name}: {error}") from None
    if position != len(body):
        raise Refusal("malformed", "the inputs' binary_data_size must add up to the bytes after the JSON")
    if "user_id" not in inputs or "item_ids" not in inputs:
        raise Refusal("invalid", "inputs: both user_id and item_ids are required")
    return request, inputs


def _json_length(headers: Headers, whole: int) -> int:
    given = headers.get(HEADER_LENGTH.encode())
    if given is None:
        return whole
    if not given.isdigit() or len(given) > 18 or int(given) > whole:
        raise Refusal("malformed", "Inference-Header-Content-Length must count the bytes of the body's JSON")
    return int(given)


def _values(tensor: InputTensor, raw: bytes | None, settings: Settings) -> list[Any]:
    count = math.prod(tensor.shape)
    if tensor.name in IDS and tensor.datatype.startswith("FP"):
        raise ValueError("the datatype of ids is BYTES or INT64")
    if tensor.name != "user_id":
        check_length(tensor.name if tensor.name in IDS else "item_ids", count, settings)
    elif count != 1:
        raise ValueError("its shape must be [1]. Send a request for each user")
    if len(tensor.shape) == 2 and 1 not in tensor.shape:
        raise ValueError("its shape must be [N] or [1, N]. Send a request for each user")
    if (raw is None) == (tensor.data is None):
        raise ValueError("send either data or parameters.binary_data_size")
    if raw is None:
        return _from_json(tensor, count)
    if tensor.datatype == "BYTES":
        return _from_prefixed(raw, count)
    dtype = np.dtype(NUMBERS[tensor.datatype])
    if len(raw) != dtype.itemsize * count:
        raise ValueError(f"its shape needs {dtype.itemsize * count:,} bytes, but {len(raw):,} came")
    numbers = np.frombuffer(raw, dtype)
    if tensor.name in IDS:
        return list(map(str, numbers.tolist()))
    return np.where(np.isnan(numbers), np.array(None), numbers).tolist()


def _from_json(tensor: InputTensor, count: int) -> list[Any]:
    data = tensor.data
    if type(data) is not list:
        raise ValueError("its data must be a list")
    if len(tensor.shape) == 2 and len(data) == tensor.shape[0] and all(type(row) is list for row in data):
        data = [value for row in data for value in row]
    if len(data) != count:
        raise ValueError(f"its shape needs {count:,} values, but {len(data):,} came")
    if tensor.name not in IDS:
        return data
    if tensor.datatype == "BYTES":
        return check_ids(data)
    if data and (set(map(type, data)) != {int} or min(data) < -(2**63) or max(data) >= 2**63):
        raise ValueError("INT64 data must be integers of 64 bits. Send other ids as BYTES")
    return list(map(str, data))


def _from_prefixed(raw: bytes, count: int) -> list[str]:
    """Each element follows its length, a little-endian uint32."""
    if count > FEW_IDS and (sound := _split_at_once(raw, count)):
        return sound
    ids, end = [], 0
    try:
        for _ in range(count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(raw, end)[0]
            ids.append(raw[start:end].decode())
    except struct.error:
        end = -1
    except UnicodeDecodeError:
        raise ValueError(f"at position {len(ids)}, an id must be UTF-8") from None
    if end != len(raw):
        raise ValueError(f"its bytes must be {count:,} ids, each after its length as a little-endian uint32")
    return check_ids(ids)


def _split_at_once(raw: bytes, count: int) -> list[str] | None:
    """The ids without a Python loop, or None unless all are sound.

    An id is short and holds no NUL, so the only zeros are the three high bytes of each length.
    """
    data = np.frombuffer(raw, np.uint8).copy()
    if len(data) - np.count_nonzero(data) != 3 * count:
        return None
    starts = (data == 0).nonzero()[0][::3] - 1
    lengths = data[starts]
    ends = starts + lengths + LENGTH.size
    if starts[0] or ends[-1] != len(raw) or (ends[:-1] != starts[1:]).any() or lengths.max() > MAX_ID_BYTES:
        return None
    data[starts] = 0
    try:
        ids = data.tobytes().decode().split("\0" * LENGTH.size)[1:]
    except UnicodeDecodeError:
        return None
    return ids if len(ids) == count else None

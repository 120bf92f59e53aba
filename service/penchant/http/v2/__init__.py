"""The Open Inference Protocol, version 2, which Triton's and KServe's clients speak."""

from importlib.metadata import version

from starlette.responses import Response

from penchant.history import Attributes
from penchant.http.auth import Access
from penchant.http.errors import Refusal
from penchant.http.health import why_not_alive, why_not_ready
from penchant.http.routing import Call, Router, json_response, to_json
from penchant.http.v2.tensors import HEADER_LENGTH, InferRequest, read_request
from penchant.http.values import by_column_name
from penchant.model import Model
from penchant.serving.scoring import Asked

router = Router()

CONTEXT = "context."  # a request parameter `context.device` is the context value `device`
SERVER = {
    "name": "penchant",
    "version": version("penchant"),
    "extensions": ["binary_tensor_data", "model_configuration", "parameters"],
}


@router.post("/v2/models/{model}/versions/{version}/infer", Access.SCORE)
@router.post("/v2/models/{model}/infer", Access.SCORE)
async def infer(call: Call) -> Response:
    model = _model(call)  # nothing is awaited before the scorer takes it, so no swap can come between
    request, inputs = read_request(call.body, call.headers, call.service.settings)
    question = Asked(
        inputs["user_id"][0], inputs["item_ids"], model.name, inputs.get("history"), _context(request)
    )
    result = await call.service.scorer.answer(question, call)
    scores = result.answer.scores
    output: dict[str, object] = {"name": "scores", "shape": scores.shape, "datatype": "FP32"}
    reply = {
        "id": request.id or call.request_id,
        "model_name": model.name,
        "model_version": str(result.model.version),
        "parameters": {
            "history_length": len(result.answer.history),
            "unknown_items": len(result.answer.unknown_items),
            "degraded": result.degraded,
        },
        "outputs": [output],
    }
    headers = {"server-timing": result.server_timing()}
    if not request.wants_binary():
        output["data"] = scores
        return json_response(reply, headers=headers)
    raw = scores.astype("<f4", copy=False).tobytes()
    output["parameters"] = {"binary_data_size": len(raw)}
    head = to_json(reply)
    headers[HEADER_LENGTH] = str(len(head))
    return Response(head + raw, headers=headers, media_type="application/octet-stream")


@router.get("/v2", Access.OPEN)
async def server_metadata(call: Call) -> Response:
    return json_response(SERVER)


@router.get("/v2/health/live", Access.PROBE)
async def live(call: Call) -> Response:
    return _verdict("live", why_not_alive(call.service))


@router.get("/v2/health/ready", Access.PROBE)
async def ready(call: Call) -> Response:
    return _verdict("ready", why_not_ready(call.service))


@router.get("/v2/models/{model}/versions/{version}/ready", Access.SCORE)
@router.get("/v2/models/{model}/ready", Access.SCORE)
async def model_ready(call: Call) -> Response:
    return _verdict("ready", why_not_ready(call.service), name=_model(call).name)


@router.get("/v2/models/{model}/versions/{version}", Access.SCORE)
@router.get("/v2/models/{model}", Access.SCORE)
async def model_metadata(call: Call) -> Response:
    """Without the optional `history`: this form cannot mark it so, and clients would take it as required."""
    model = _model(call)
    return json_response(
        {
            "name": model.name,
            "versions": [str(model.version)],
            "platform": "penchant",
            "inputs": [
                {"name": "user_id", "datatype": "BYTES", "shape": [1]},
                {"name": "item_ids", "datatype": "BYTES", "shape": [-1]},
            ],
            "outputs": [{"name": "scores", "datatype": "FP32", "shape": [-1]}],
        }
    )


@router.get("/v2/models/{model}/versions/{version}/config", Access.SCORE)
@router.get("/v2/models/{model}/config", Access.SCORE)
async def model_configuration(call: Call) -> Response:
    """Triton's extension, which many of its clients read before they infer."""
    return json_response(
        {
            "name": _model(call).name,
            "platform": "penchant",
            "max_batch_size": 0,
            "input": [
                {"name": "user_id", "data_type": "TYPE_STRING", "dims": [1]},
                {"name": "item_ids", "data_type": "TYPE_STRING", "dims": [-1]},
                {"name": "history", "data_type": "TYPE_STRING", "dims": [-1], "optional": True},
            ],
            "output": [{"name": "scores", "data_type": "TYPE_FP32", "dims": [-1]}],
        }
    )


def _model(call: Call) -> Model:
    model = call.service.scorer.find(call.params["model"], call).model
    if "version" in call.params and call.params["version"] != str(model.version):
        raise Refusal(
            "unknown_model",
            f"version: {model.name} serves version {model.version}. Ask for that, or for none",
        )
    return model


def _context(request: InferRequest) -> Attributes | None:
    if not request.parameters:
        return None
    given = request.parameters.items()
    try:
        return by_column_name(
            {name[len(CONTEXT) :]: value for name, value in given if name.startswith(CONTEXT)}
        )
    except ValueError as error:
        raise Refusal("invalid", f"parameters: {error}") from None


def _verdict(state: str, problem: str | None, **more: str) -> Response:
    if problem:
        return json_response({**more, state: False, "error": problem}, 503, {"retry-after": "1"})
    return json_response({**more, state: True})

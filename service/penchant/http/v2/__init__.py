"""The Open Inference Protocol, version 2, which Triton's and KServe's clients speak."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, Response

from penchant.http.errors import HEADERS
from penchant.http.health import why_not_alive, why_not_ready
from penchant.http.responses import OrjsonResponse, to_json
from penchant.http.routes import SCORING_KEY, CurrentExchange, CurrentService, new_router
from penchant.http.tracing import report_stages
from penchant.http.v2.tensors import FEATURE, HEADER_LENGTH, IDS, INFER_BODY, InferRequest, read_request
from penchant.http.values import by_column_name
from penchant.records.history import Attributes
from penchant.records.item_values import read_features
from penchant.scoring.model import Model
from penchant.serving.refusals import Refusal
from penchant.serving.request import ScoringRequest

hot = new_router("v2", dependencies=[SCORING_KEY])
router = new_router("v2")

MODEL = "/v2/models/{model}"
VERSION = "/v2/models/{model}/versions/{version}"
CONTEXT = "context."  # a request parameter `context.device` is the context value `device`
SERVER = {
    "name": "penchant",
    "version": version("penchant"),
    "extensions": ["binary_tensor_data", "model_configuration", "parameters"],
}


async def _served_model(model: str, exchange: CurrentExchange) -> Model:
    return exchange.service.scorer.find(model, exchange).model


async def _check_version(model: str, version: str, exchange: CurrentExchange) -> None:
    if version != str(serving := (await _served_model(model, exchange)).version):
        raise Refusal(
            "unknown_model", f"version: {model} serves version {serving}. Ask for that, or for none"
        )


ServedModel = Annotated[Model, Depends(_served_model)]
OF_MODEL: dict[str, Any] = {"dependencies": [SCORING_KEY]}
OF_VERSION: dict[str, Any] = {"dependencies": [SCORING_KEY, Depends(_check_version)]}


@hot.post(f"{VERSION}/infer", openapi_extra=INFER_BODY)
async def infer_with_version(model: str, version: str, exchange: CurrentExchange) -> Response:
    """A 404 unless this version is the one being served."""
    await _check_version(model, version, exchange)  # it never yields, so no swap can come between
    return await infer(model, exchange)


@hot.post(f"{MODEL}/infer", openapi_extra=INFER_BODY)
async def infer(model: str, exchange: CurrentExchange) -> Response:
    """The scores of /v1/score, from JSON or binary tensors."""
    service = exchange.service
    service.scorer.find(model, exchange)  # a wrong name is reported before a wrong body
    request, inputs = read_request(exchange.body, exchange.headers, service.settings)
    question = ScoringRequest(
        inputs["user_id"][0], inputs["item_ids"], context=_context(request), model=model
    )
    if "history" in inputs:
        question.past = inputs["history"], None
    if features := {name.removeprefix(FEATURE): inputs[name] for name in inputs.keys() - IDS}:
        question.features = read_features(features, len(inputs["item_ids"]))
    result = await service.scorer.answer(question, exchange)
    answer = result.answer
    chances = dict(zip(_outputs_of(result.model), [answer.scores, *answer.goals.values()], strict=True))
    outputs, tails = [], []
    for name, is_binary in request.wanted(chances).items():
        output: dict[str, object] = {"name": name, "shape": chances[name].shape, "datatype": "FP32"}
        if is_binary:
            tails.append(chances[name].astype("<f4", copy=False).tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": len(tails[-1])}})
        else:
            outputs.append(output | {"data": chances[name]})
    reply = {
        "id": request.id or exchange.request_id,
        "model_name": model,
        "model_version": str(result.model.version),
        "parameters": {
            "history_length": len(answer.history),
            "unknown_items": len(answer.unknown_items),
            "degraded": result.degraded,
        },
        "outputs": outputs,
    }
    headers = report_stages(result, exchange.scope["app"])
    if not tails:
        return OrjsonResponse(reply, headers=headers)
    head = to_json(reply)
    headers[HEADER_LENGTH] = str(len(head))
    return Response(b"".join([head, *tails]), headers=headers, media_type="application/octet-stream")


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return SERVER


@router.get("/v2/health/live")
async def server_live(service: CurrentService) -> Response:
    return _verdict("live", why_not_alive(service))


@router.get("/v2/health/ready")
async def server_ready(service: CurrentService) -> Response:
    return _verdict("ready", why_not_ready(service))


@router.get(f"{VERSION}/ready", name="version_ready", **OF_VERSION)
@router.get(f"{MODEL}/ready", **OF_MODEL)
async def model_ready(served: ServedModel, service: CurrentService) -> Response:
    return _verdict("ready", why_not_ready(service), name=served.name)


@router.get(VERSION, name="version_metadata", **OF_VERSION)
@router.get(MODEL, **OF_MODEL)
async def model_metadata(served: ServedModel) -> dict[str, Any]:
    """Without the optional inputs: this form cannot mark them so, and clients would require them."""
    return {
        "name": served.name,
        "versions": [str(served.version)],
        "platform": "penchant",
        "inputs": [
            {"name": "user_id", "datatype": "BYTES", "shape": [1]},
            {"name": "item_ids", "datatype": "BYTES", "shape": [-1]},
        ],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1]} for name in _outputs_of(served)],
    }


@router.get(f"{VERSION}/config", name="version_configuration", **OF_VERSION)
@router.get(f"{MODEL}/config", **OF_MODEL)
async def model_configuration(served: ServedModel) -> dict[str, Any]:
    """Triton's extension, which many of its clients read before they infer."""
    return {
        "name": served.name,
        "platform": "penchant",
        "max_batch_size": 0,
        "input": [
            {"name": "user_id", "data_type": "TYPE_STRING", "dims": [1]},
            {"name": "item_ids", "data_type": "TYPE_STRING", "dims": [-1]},
            {"name": "history", "data_type": "TYPE_STRING", "dims": [-1], "optional": True},
            *(
                {"name": FEATURE + feature.name, "dims": [-1], "optional": True}
                | {"data_type": "TYPE_FP32" if feature.is_number else "TYPE_STRING"}
                for feature in served.manifest.candidate_features
            ),
        ],
        "output": [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]} for name in _outputs_of(served)],
    }


def _outputs_of(model: Model) -> list[str]:
    return ["scores", *(f"goals.{goal}" for goal in model.manifest.goals)]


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
        return OrjsonResponse({**more, state: False, "error": problem}, 503, HEADERS[503])
    return OrjsonResponse({**more, state: True})

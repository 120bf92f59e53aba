"""The page that shows the OpenAPI document. Its scripts come from this server, because a script from
elsewhere could read every history."""

from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.responses import FileResponse, HTMLResponse, Response

from penchant.serving.refusals import Refusal

router = APIRouter(include_in_schema=False)

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Penchant API</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><link rel="stylesheet" href="docs/swagger-ui.css">
<div id="page"></div>
<script src="docs/swagger-ui-bundle.js"></script><script src="docs/start.js"></script></html>"""
START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#page", validatorUrl: null});'
POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


@router.get("/docs")
async def page() -> Response:
    return HTMLResponse(PAGE, headers={"content-security-policy": POLICY})


@router.get("/docs/{file}")
async def asset(file: str) -> Response:
    if file == "start.js":
        return Response(START, media_type="text/javascript")
    if file not in ("swagger-ui.css", "swagger-ui-bundle.js"):
        raise Refusal("unknown_path", "there is no such file")
    return FileResponse(str(files("fastapi_offline") / "static" / file))


def leave_out_keys(app: FastAPI) -> None:
    """For a server that has none: its document must not ask for one."""
    with_keys = app.openapi

    def without_keys() -> dict[str, Any]:
        document = with_keys()
        for path in document["paths"].values():
            for operation in path.values():
                if operation.get("security") == [{"HTTPBearer": []}]:
                    del operation["security"]
        return document

    app.openapi = without_keys  # type: ignore[method-assign]

"""The server's paths."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stolon.core.sizes import format_size
from stolon.serve.access import AccessPolicy
from stolon.serve.completions import ChatCompletion, Completion
from stolon.serve.errors import ApiError
from stolon.serve.parameters import ChatParameters, Parameters, TextParameters
from stolon.serve.request_queue import RequestQueue


def make_app(name: str, queue: RequestQueue, access: AccessPolicy, max_request_bytes: int) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},  # no prompts
        dependencies=[Depends(access.check_source)],
        exception_handlers={ApiError: _refuse, HTTPException: _refuse_path},
    )
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(access.check_key)])
    description = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stolon"}

    def check_name(model: str | None) -> None:
        if model not in (name, None):
            raise ApiError(
                404, f"this server has the model {name!r}, not {model!r}", "model", "model_not_found"
            )

    async def complete(request: Request, kind: type[Parameters], shape: type[Completion]) -> Response:
        parameters = kind.parse(await _read_body(request, max_request_bytes))
        check_name(parameters.model)
        completion, updates = shape(name, parameters), await queue.start(parameters, request.receive)
        if not parameters.stream:
            return JSONResponse(await completion.whole(updates))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy holds tokens back
        return StreamingResponse(completion.events(updates), headers=headers, media_type="text/event-stream")

    @v1.post("/chat/completions")
    async def complete_chat(request: Request) -> Response:
        return await complete(request, ChatParameters, ChatCompletion)

    @v1.post("/completions")
    async def complete_text(request: Request) -> Response:
        return await complete(request, TextParameters, Completion)

    @v1.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [description]}

    @v1.get("/models/{model:path}")
    async def describe_model(model: str) -> dict[str, Any]:
        check_name(model)
        return description

    @app.get("/health")
    async def report_health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(v1)
    return app


async def _read_body(request: Request, limit: int) -> bytes:
    """Starlette's own limit answers in plain text, and not in OpenAI's shape."""
    message = f"the body is larger than --max-request-size, which is {format_size(limit)}"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, message, code="request_too_large")
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise ApiError(413, message, code="request_too_large")
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    return bytes(body)


async def _refuse(_: Request, error: ApiError) -> Response:
    return error.response()


async def _refuse_path(request: Request, error: HTTPException) -> Response:
    body = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}").body()
    return JSONResponse(body, error.status_code, error.headers)

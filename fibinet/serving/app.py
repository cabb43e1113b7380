"""The HTTP interface of a `Ranker`."""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from fibinet.features.online import StoreError
from fibinet.serving.monitoring import ServerMetrics
from fibinet.serving.ranker import Ranker, Ranking
from fibinet.serving.requests import MAX_CANDIDATES, RequestError

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]

MAX_BODY_BYTES = 8_000_000
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The token is missing or wrong."},
    413: {"description": f"The body has more than {MAX_BODY_BYTES:,} bytes."},
    422: {"description": "The request is invalid; `detail` names the key."},
    503: {"description": "The online store is unreachable or lacks the features."},
}


class RankRequest(BaseModel):
    """Keys are the logs' column names. Values are text, numbers, null, or lists for list fields."""

    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] = Field(default={}, description="The values that all candidates share.")
    candidates: list[dict[str, Any]] = Field(max_length=MAX_CANDIDATES, fail_fast=True)


def create_app(ranker: Ranker, token: str | None = None, multiprocess: bool = False) -> FastAPI:
    """Create the HTTP application.

    Args:
        ranker: Scores the requests.
        token: The bearer token that callers must send, or None for no authentication.
        multiprocess: Whether this is one of several worker processes.
    """
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="fibinet", docs_url=None, redoc_url=None)
    metrics = ServerMetrics(ranker, multiprocess)
    authentication = [Depends(_create_token_check(token))] if token else []
    request_body = {
        "required": True,
        "content": {"application/json": {"schema": RankRequest.model_json_schema()}},
    }

    @app.post(
        "/rank",
        name="rank",
        dependencies=authentication,
        response_model=Ranking,
        responses=_ERROR_RESPONSES,
        openapi_extra={"requestBody": request_body},
    )
    async def rank_candidates(request: Request) -> Response:
        """Return the click probability of each candidate."""
        start_time, status = time.perf_counter(), 500
        try:
            content = await run_in_threadpool(_rank_candidates, ranker, await _read_body(request))
            status = 200
            return Response(content, media_type="application/json")
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.latency.labels(status).observe(time.perf_counter() - start_time)

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Return 200 while the process runs."""
        return {"status": "ok"}

    @app.get("/ready", name="ready", responses={503: _ERROR_RESPONSES[503]})
    def get_readiness() -> dict[str, str]:
        """Return 200 if the online store has this model's features."""
        try:
            ranker.model.check_store()
        except StoreError as error:
            raise HTTPException(503, str(error)) from None
        return {"status": "ready"}

    @app.get("/version", name="version", dependencies=authentication)
    async def get_version() -> dict[str, Any]:
        """Return the served version, its required keys, and why a newer one was not loaded."""
        model = ranker.model
        keys = list(model.parser.required_columns.values())
        return {"version": model.bundle.version, "keys": keys, "refused": ranker.load_error}

    @app.get("/metrics", name="metrics", dependencies=authentication, response_class=Response)
    def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    return app


def _create_token_check(token: str) -> Callable[[Bearer], Awaitable[None]]:
    async def check_token(bearer: Bearer) -> None:
        if not bearer or not secrets.compare_digest(bearer.credentials.encode(), token.encode()):
            raise HTTPException(401, "Send the token as a bearer.", {"WWW-Authenticate": "Bearer"})

    return check_token


async def _read_body(request: Request) -> bytearray:
    size_error = HTTPException(413, f"The body may have at most {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise size_error
    except ClientDisconnect:
        raise HTTPException(400, "The body is incomplete.") from None
    return body


def _rank_candidates(ranker: Ranker, body: bytearray) -> bytes:
    try:
        request = RankRequest.model_validate_json(body)
        return to_json(ranker.rank(request.context, request.candidates))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))[:200] or "The body"
        raise HTTPException(422, f"{location}: {first_error['msg']}.") from None
    except RequestError as error:
        raise HTTPException(422, str(error)) from None
    except StoreError as error:
        raise HTTPException(503, str(error)) from None

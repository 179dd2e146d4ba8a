"""`serve`: a run behind HTTP."""

import asyncio
import gc
import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from datamodules.errors import UsageError
from datamodules.utils.terminal import say
from datamodules.utils.threads import thread_count, thread_pool
from nextstop import __version__
from nextstop.runs.run import Run
from nextstop.serving.answers import answer, warm_up
from nextstop.serving.bodies import (
    Answer,
    Answers,
    BatchRequest,
    Event,
    EventBatch,
    Query,
    RankingOptions,
    Receipt,
    SingleRequest,
)
from nextstop.serving.feed import Feed
from nextstop.serving.intake import rows_of

MAX_BYTES = 8 * 2**20
TOKEN = "NEXTSTOP_TOKEN"
FOLLOW_SECONDS = 0.2


def create_app(run: Run, feed: Feed | None = None, token: str | None = None) -> FastAPI:
    """The HTTP API of a run. The model is warmed up, so that the first request is as quick as the rest."""
    if run.metrics["label"] == "contest":
        raise UsageError(
            "This run reads events that come after a query, as only a contest allows. It cannot be served."
        )
    # One thread ranks: models need not be thread-safe, memory stays level, and /health answers meanwhile.
    ranking_thread = thread_pool(1, thread_count())
    ranking_thread.submit(warm_up, run, feed).result()
    app = FastAPI(title=f"nextstop: {run.record.name}", version=__version__)
    app.add_middleware(_SizeLimit)
    _add_error_handlers(app)
    _add_intake(app, feed, token)

    async def answer_in_thread(queries: list[Query], options: RankingOptions) -> list[dict[str, list]]:
        return await asyncio.wrap_future(ranking_thread.submit(answer, run, feed, queries, options))

    @app.post("/recommend", response_model=Answer)
    async def recommend(body: SingleRequest) -> JSONResponse:
        """The best k items after one history."""
        answers = await answer_in_thread([body], body)
        return JSONResponse(answers[0])

    @app.post("/recommend/batch", response_model=Answers)
    async def recommend_batch(body: BatchRequest) -> JSONResponse:
        """The same for several histories, in their order."""
        answers = await answer_in_thread(body.queries, body)
        return JSONResponse({"results": answers})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ready", "model": run.record.name, "items": len(run.vocabulary), "needs": run.record.needs}

    return app


def serve_run(run: Run, host: str, port: int, journal: Path | None = None) -> None:
    """Serves the run until the process is stopped. With a `journal` it takes events."""
    if not 0 <= port < 2**16:
        raise UsageError("--port must be from 0 to 65535.")
    token = os.environ.get(TOKEN)
    if journal and not token and not _is_loopback(host):
        raise UsageError(
            f"Anyone who reaches {host or 'this machine'} could send events. Set {TOKEN} to a secret that senders know."
        )
    if journal and journal.resolve().is_relative_to(run.path.resolve()):
        raise UsageError("--events must lie outside the run, since an update replaces that folder.")
    feed = Feed(run, journal) if journal else None
    app = create_app(run, feed, token)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if feed:
        threading.Thread(target=_follow, args=[feed], daemon=True).start()
    gc.freeze()  # a full collection would otherwise walk all the loaded modules during some request
    say(f"Ready on http://{host}:{listener.getsockname()[1]}; the API is described at /docs")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _add_intake(app: FastAPI, feed: Feed | None, token: str | None) -> None:
    intake_thread = thread_pool(1, 1)

    async def check_token(authorization: Annotated[str, Header()] = "") -> None:
        if token and not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, f"Send the server's {TOKEN} as the header Authorization: Bearer TOKEN.")

    def take(events: list[Event]) -> Receipt:
        if feed is None:
            raise UsageError("This server was started without --events, so it takes none.")
        n_added = feed.add(rows_of(events, feed.run.record))
        return Receipt(added=n_added, repeated=len(events) - n_added)

    @app.post("/events", dependencies=[Depends(check_token)])
    async def events(body: EventBatch) -> Receipt:
        """Answers once all the events are on disk and count in this server's lists. If one is wrong, none is taken."""
        return await asyncio.wrap_future(intake_thread.submit(take, body.events))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):  # a name
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _follow(feed: Feed) -> None:
    """Counts the events that other servers write to the journal."""
    while True:
        time.sleep(FOLLOW_SECONDS)
        with suppress(OSError):  # a request reports it
            feed.catch_up()


def _add_error_handlers(app: FastAPI) -> None:
    """A bad request gets status 422 and one message, and a journal that cannot be used gives 503."""

    @app.exception_handler(UsageError)
    async def refuse(_: Request, error: UsageError) -> JSONResponse:
        return _refusal(str(error))

    @app.exception_handler(OSError)
    async def give_up(_: Request, error: OSError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    @app.exception_handler(UnicodeError)
    async def refuse_text(_: Request, error: UnicodeError) -> JSONResponse:
        return _refusal(f"The request holds text that is not valid Unicode: {error}")

    @app.exception_handler(RequestValidationError)
    async def refuse_body(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        hint = " Send JSON, with Content-Type: application/json." if isinstance(first.get("input"), bytes) else ""
        location = ".".join(map(str, first["loc"]))
        return _refusal(f"{location}: {first['msg']}.{hint}")


def _refusal(message: str) -> JSONResponse:
    valid_text = message[:1000].encode(errors="replace").decode()
    return JSONResponse({"detail": valid_text}, 422)


class _SizeLimit:
    """Refuses a body once it passes the limit, without reading the rest."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: dict, receive: Callable[[], Awaitable[dict]], send: Callable) -> None:
        size = 0

        async def counted() -> dict:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BYTES:
                raise HTTPException(413, f"The request is larger than {MAX_BYTES // 2**20} MiB.")
            return message

        await self.app(scope, counted, send)

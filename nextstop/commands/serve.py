"""`serve`: a run behind HTTP."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr
from starlette.exceptions import HTTPException

from datamodules.errors import UsageError
from datamodules.events import Events, Queries
from datamodules.logs.from_lists import queries_from_lists
from datamodules.logs.log import MAX_SEQUENCE_LENGTH
from datamodules.options import USER
from datamodules.utils.threads import thread_count, thread_pool
from datamodules.vocabulary import NO_ITEM
from nextstop import __version__
from nextstop.output.progress import say
from nextstop.runs.run import Run
from nextstop.settings import MAX_RECOMMENDATIONS

MAX_BYTES, MAX_QUERIES, MAX_ANSWERS = 8 * 2**20, 1000, 1_000_000

Id = StrictStr | StrictInt
Value = StrictStr | StrictInt | float | list[float] | None


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Query(Body):
    history: list[Id] = Field(max_length=MAX_SEQUENCE_LENGTH, fail_fast=True)
    """Item ids, oldest first. Unknown ones are skipped."""
    times: list[Value] | None = Field(None, fail_fast=True)
    """One for each item, written as in the training data."""
    fields: dict[str, Annotated[list[Value], Field(fail_fast=True)]] = Field(default_factory=dict, max_length=1000)
    """Side columns of the history: a value for each item."""
    context: dict[str, Value] = Field(default_factory=dict, max_length=1000)
    """What is known of the coming event, such as its `time`."""
    user: Id | None = None
    sequence: Id | None = None
    """The id that this history has in the training data, if it has one."""


class Choice(Body):
    k: StrictInt = Field(10, ge=1, le=MAX_RECOMMENDATIONS)
    allowed: list[Id] | None = Field(None, fail_fast=True)
    """Recommend only among these."""
    excluded: list[Id] | None = Field(None, fail_fast=True)
    """Never recommend these."""


class SingleRequest(Choice, Query):
    pass


class BatchRequest(Choice):
    queries: list[Query] = Field(max_length=MAX_QUERIES, fail_fast=True)


class Answer(BaseModel):
    items: list[str]
    scores: list[float]


class Answers(BaseModel):
    results: list[Answer]


def answer(run: Run, queries: list[Query], choice: Choice) -> list[dict[str, list]]:
    if len(queries) * choice.k > MAX_ANSWERS:
        raise UsageError(f"Queries times k may be at most {MAX_ANSWERS:,}.")
    alike: dict[tuple, list[int]] = {}
    for index, query in enumerate(queries):  # queries that carry the same fields are ranked together
        lacking = (query.times is None, query.user is None, query.sequence is None)
        carried = (lacking, frozenset(query.fields), frozenset(query.context))
        alike.setdefault(carried, []).append(index)
    allowed, answers = run.mask(choice.allowed, choice.excluded), {}
    for indices in alike.values():
        ranking = run.rank(_encode(run, [queries[index] for index in indices]), choice.k, allowed)
        for index, items, scores in zip(indices, *ranking, strict=True):
            listed = items != NO_ITEM
            answers[index] = {"items": run.vocabulary.ids[items[listed]].tolist(), "scores": scores[listed].tolist()}
    return [answers[index] for index in range(len(queries))]


def create_app(run: Run) -> FastAPI:
    """Warms the model up, so that the first request is as quick as the rest."""
    if run.metrics["label"] == "contest":
        raise UsageError(
            "This run reads events that come after a query, as only a contest allows. It cannot be served."
        )
    # One thread ranks: models need not be thread-safe, memory stays level, and /health answers meanwhile.
    ranker = thread_pool(1, thread_count())
    ranker.submit(_warm_up, run).result()
    app = FastAPI(title=f"nextstop: {run.record.name}", version=__version__)
    app.add_middleware(_SizeLimit)

    @app.post("/recommend", response_model=Answer)
    async def recommend(body: SingleRequest) -> JSONResponse:
        """The best k items after one history."""
        return JSONResponse((await asyncio.wrap_future(ranker.submit(answer, run, [body], body)))[0])

    @app.post("/recommend/batch", response_model=Answers)
    async def recommend_batch(body: BatchRequest) -> JSONResponse:
        """The same for several histories, in their order."""
        return JSONResponse({"results": await asyncio.wrap_future(ranker.submit(answer, run, body.queries, body))})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ready", "model": run.record.name, "items": len(run.vocabulary), "needs": run.record.needs}

    @app.exception_handler(UsageError)
    async def refuse(_: Request, error: UsageError) -> JSONResponse:
        return _refusal(str(error))

    @app.exception_handler(UnicodeError)
    async def refuse_text(_: Request, error: UnicodeError) -> JSONResponse:
        return _refusal(f"The request holds text that is not valid Unicode: {error}")

    @app.exception_handler(RequestValidationError)
    async def refuse_body(_: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        hint = " Send JSON, with Content-Type: application/json." if isinstance(fault.get("input"), bytes) else ""
        return _refusal(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}.{hint}")

    return app


def serve(run: Run, host: str, port: int) -> None:
    if not 0 <= port < 2**16:
        raise UsageError("--port must be from 0 to 65535.")
    app = create_app(run)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    say(f"Ready on http://{host}:{listener.getsockname()[1]}; the API is described at /docs")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _encode(run: Run, queries: list[Query]) -> Queries:
    first = queries[0]
    return queries_from_lists(
        [query.history for query in queries],
        run.vocabulary,
        run.record.events,
        times=None if first.times is None else [query.times or [] for query in queries],
        fields={name: [query.fields[name] for query in queries] for name in first.fields},
        coming={name: [query.context[name] for query in queries] for name in first.context},
        users=None if first.user is None else [query.user for query in queries],
        ids=None if first.sequence is None else [query.sequence for query in queries],
        options=run.record.options,
    )


def _warm_up(run: Run) -> None:
    """Ranks a made-up query, with a zero for each field that the run knows."""
    schema, common = run.record.events, run.model.catalogue.by_popularity[:5]
    bare = Events.from_lists([common], len(run.vocabulary))
    columns = {name: np.zeros((len(common), *shape), dtype) for name, (dtype, shape) in run.record.arrays.items()}
    history = replace(bare, schema=schema, columns=columns, traits={USER: np.zeros(1, np.int64)})
    run.model.top_k(Queries(history if run.record.needs else bare), 10)


def _refusal(message: str) -> JSONResponse:
    return JSONResponse({"detail": message[:1000].encode(errors="replace").decode()}, 422)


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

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
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr
from starlette.exceptions import HTTPException

from datamodules.errors import UsageError
from datamodules.events import Events, Queries
from datamodules.logs.from_lists import queries_from_lists
from datamodules.logs.log import MAX_SEQUENCE_LENGTH
from datamodules.logs.marks import LIST_MARKS
from datamodules.options import USER
from datamodules.utils.terminal import say
from datamodules.utils.threads import thread_count, thread_pool
from datamodules.vocabulary import NO_ITEM
from nextstop import __version__
from nextstop.runs.run import Run
from nextstop.settings import MAX_RECOMMENDATIONS

MAX_BYTES = 8 * 2**20
MAX_QUERIES = 1000
MAX_ANSWERS = 1_000_000

Id = StrictStr | StrictInt
Value = StrictStr | StrictInt | float | list[float] | None


class Body(BaseModel):
    """A part of a request. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Query(Body):
    """One history, and what else is known about it."""

    history: list[Id] = Field(max_length=MAX_SEQUENCE_LENGTH, fail_fast=True)
    """Item ids, oldest first. Unknown ones are skipped."""
    times: list[Value] | None = Field(None, fail_fast=True)
    """One for each item, written as in the training data. Where the run predicts steps, equal ones make a basket."""
    types: list[Id] | None = Field(None, fail_fast=True)
    """The type of each event, such as `view`."""
    weights: list[float] | None = Field(None, fail_fast=True)
    targets: list[StrictBool] | None = Field(None, fail_fast=True)
    """Whether each event meets the run's `--target`. It is not needed where the types tell."""
    fields: dict[str, Annotated[list[Value], Field(fail_fast=True)]] = Field(default_factory=dict, max_length=1000)
    """Side columns of the history: a value for each item."""
    context: dict[str, Value] = Field(default_factory=dict, max_length=1000)
    """What is known of the coming event, such as its `time`."""
    user: Id | None = None
    sequence: Id | None = None
    """The id that this history has in the training data, if it has one."""


class RankingOptions(Body):
    """How many items to recommend, and from which."""

    k: StrictInt = Field(10, ge=1, le=MAX_RECOMMENDATIONS)
    allowed: list[Id] | None = Field(None, fail_fast=True)
    """Recommend only among these."""
    excluded: list[Id] | None = Field(None, fail_fast=True)
    """Never recommend these."""


class SingleRequest(RankingOptions, Query):
    """The body of `/recommend`: one query and its options."""


class BatchRequest(RankingOptions):
    """The body of `/recommend/batch`: several queries that share their options."""

    queries: list[Query] = Field(max_length=MAX_QUERIES, fail_fast=True)


class Answer(BaseModel):
    """The recommended items for one query, best first, with their scores."""

    items: list[str]
    scores: list[float]


class Answers(BaseModel):
    """An answer for each query, in the order of the request."""

    results: list[Answer]


def answer(run: Run, queries: list[Query], options: RankingOptions) -> list[dict[str, list]]:
    """The fields of an `Answer` for each query."""
    if len(queries) * options.k > MAX_ANSWERS:
        raise UsageError(f"Queries times k may be at most {MAX_ANSWERS:,}.")
    allowed = run.mask(options.allowed, options.excluded)
    answers = {}
    for indices in _group_by_fields(queries):
        batch = _encode(run, [queries[index] for index in indices])
        ranking = run.rank(batch, options.k, allowed)
        for index, items, scores in zip(indices, ranking.items, ranking.scores, strict=True):
            listed = items != NO_ITEM
            answers[index] = {"items": run.vocabulary.ids[items[listed]].tolist(), "scores": scores[listed].tolist()}
    return [answers[index] for index in range(len(queries))]


def create_app(run: Run) -> FastAPI:
    """The HTTP API of a run. The model is warmed up, so that the first request is as quick as the rest."""
    if run.metrics["label"] == "contest":
        raise UsageError(
            "This run reads events that come after a query, as only a contest allows. It cannot be served."
        )
    # One thread ranks: models need not be thread-safe, memory stays level, and /health answers meanwhile.
    ranking_thread = thread_pool(1, thread_count())
    ranking_thread.submit(_warm_up, run).result()
    app = FastAPI(title=f"nextstop: {run.record.name}", version=__version__)
    app.add_middleware(_SizeLimit)
    _add_error_handlers(app)

    async def answer_in_thread(queries: list[Query], options: RankingOptions) -> list[dict[str, list]]:
        return await asyncio.wrap_future(ranking_thread.submit(answer, run, queries, options))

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


def serve_run(run: Run, host: str, port: int) -> None:
    """Serves the run until the process is stopped."""
    if not 0 <= port < 2**16:
        raise UsageError("--port must be from 0 to 65535.")
    app = create_app(run)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    say(f"Ready on http://{host}:{listener.getsockname()[1]}; the API is described at /docs")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _group_by_fields(queries: list[Query]) -> list[list[int]]:
    """The indices of the queries, in groups that carry the same fields and so can be ranked as one batch."""
    groups: dict[tuple, list[int]] = {}
    for index, query in enumerate(queries):
        missing = tuple(getattr(query, name) is None for name in ("times", "user", "sequence", *LIST_MARKS))
        signature = (missing, frozenset(query.fields), frozenset(query.context))
        groups.setdefault(signature, []).append(index)
    return list(groups.values())


def _encode(run: Run, queries: list[Query]) -> Queries:
    """One batch from queries that all carry the same fields."""
    first = queries[0]
    given_marks = [name for name in LIST_MARKS if getattr(first, name) is not None]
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
        marks={name: [getattr(query, name) for query in queries] for name in given_marks},
    )


def _warm_up(run: Run) -> None:
    """Ranks a made-up query, with a zero for each field that the run knows."""
    common = run.model.catalogue.by_popularity[:5]
    bare = Events.from_lists([common], len(run.vocabulary))
    columns = {name: np.zeros((len(common), *shape), dtype) for name, (dtype, shape) in run.record.arrays.items()}
    history = replace(bare, schema=run.record.events, columns=columns, traits={USER: np.zeros(1, np.int64)})
    run.model.top_k(Queries(history if run.record.needs else bare), 10)


def _add_error_handlers(app: FastAPI) -> None:
    """A bad request gets status 422 and one message."""

    @app.exception_handler(UsageError)
    async def refuse(_: Request, error: UsageError) -> JSONResponse:
        return _refusal(str(error))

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

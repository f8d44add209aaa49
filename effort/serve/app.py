"""The routes. Nothing here touches the model, so they answer while it writes."""

from __future__ import annotations

import asyncio
import functools
import hmac
import json
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from effort.serve.failures import ApiError
from effort.serve.jobs import Job, Jobs
from effort.serve.schema import ChatRequest, TextRequest
from effort.serve.tasks import Service

LISTED_EFFORTS = (0.75, 0.5, 0.375)
_SECONDS_BETWEEN_KEEPALIVES = 5  # a stream may wait in the queue for longer than a client would


@dataclass(frozen=True)
class Rules:
    """Who may ask, and how much."""

    api_key: str | None
    allowed_origins: Sequence[str]
    max_body_bytes: int
    max_queue: int  # the requests that wait behind the one being answered


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if request.method == "OPTIONS":
            return Response(status_code=204)
        message = f"{request.method} {request.url.path}: {error.detail}"
        return _json(ApiError(message, status=error.status_code).body, error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("the server failed: its log says why", status=500)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return _json(error.body, error.status, headers)


class _Completions:
    """A bare ASGI endpoint, since it has to hear a client hang up before anything is sent."""

    def __init__(self, api: Api, kind: type[ChatRequest | TextRequest]) -> None:
        self._answer = functools.partial(api.answer, kind)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(Request(scope, receive), send)


class Api:
    def __init__(self, service: Service, jobs: Jobs, rules: Rules) -> None:
        self._service, self._jobs, self._rules = service, jobs, rules
        self._created, self._admitted = int(time.time()), 0
        self._tokenizing = ThreadPoolExecutor(1)  # a long prompt takes seconds

    def app(self) -> ASGIApp:
        chat, text = _Completions(self, ChatRequest), _Completions(self, TextRequest)
        routes = [
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", text, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _failed)
        app = Starlette(routes=routes, exception_handlers=handlers)
        if origins := self._rules.allowed_origins:
            return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
        return app

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        name = self._service.name
        names = [name, *(f"{name}:{effort}" for effort in LISTED_EFFORTS)]
        data = {"data": [self._model(name) for name in names]}
        if asked := request.path_params.get("name"):
            self._service.effort_of(asked)
            return _json(self._model(asked) | data)  # mlx-lm's clients read the list here
        return _json({"object": "list"} | data)

    def _model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "effort"}

    def _check_key(self, request: Request) -> None:
        if (key := self._rules.api_key) is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if not (right and scheme.lower() == "bearer"):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        most, body = self._rules.max_body_bytes, bytearray()
        too_long = f"the body is longer than {most} bytes (--max-body-bytes sets another limit)"
        if int(request.headers.get("content-length", 0)) > most:
            raise ApiError(too_long, status=413)
        try:
            async for part in request.stream():
                body += part
                if len(body) > most:
                    raise ApiError(too_long, status=413)
        except ClientDisconnect:
            raise ApiError("the body was cut short") from None
        return bytes(body)

    async def answer(
        self, kind: type[ChatRequest | TextRequest], request: Request, send: Send
    ) -> None:
        self._check_key(request)
        fields = kind.parse(await self._body(request))
        if self._admitted > self._rules.max_queue:
            message = f"the queue of {self._rules.max_queue} is full: try again shortly"
            raise ApiError(message, status=503, code="queue_full")
        self._admitted += 1
        replying = asyncio.create_task(self._reply(fields, request, send))
        hung_up = asyncio.ensure_future(request.receive())  # nothing else follows the body
        try:
            await asyncio.wait((replying, hung_up), return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
        finally:
            self._admitted -= 1
            replying.cancel()
            hung_up.cancel()

    async def _reply(self, fields: ChatRequest | TextRequest, request: Request, send: Send) -> None:
        loop = asyncio.get_running_loop()
        task = await loop.run_in_executor(self._tokenizing, self._service.task, fields)
        job = Job(self._service, task)
        self._jobs.add(job)
        try:
            if job.stream:
                headers = {"Cache-Control": "no-cache"}
                stream = StreamingResponse(_events(job), 200, headers, "text/event-stream")
                await stream.stream_response(send)
            else:
                await job.news.wait()
                if job.error:
                    raise job.error
                await _json(job.output.pop())(request.scope, request.receive, send)
        finally:
            job.halted = True


async def _events(job: Job) -> AsyncIterator[str]:
    done = False
    while not done:
        try:
            async with asyncio.timeout(_SECONDS_BETWEEN_KEEPALIVES):
                await job.news.wait()
        except TimeoutError:
            yield ": keepalive\n\n"
            continue
        job.news.clear()
        done = job.done
        chunks = [json.dumps(job.output.popleft()) for _ in range(len(job.output))]
        if done:
            chunks.append(json.dumps(job.error.body) if job.error else "[DONE]")
        yield "".join(f"data: {chunk}\n\n" for chunk in chunks)

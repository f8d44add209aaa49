"""The routes. Nothing here touches the model, so they answer while it writes."""

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from effort.serve import failures
from effort.serve.apis import messages
from effort.serve.apis.base import Exchange
from effort.serve.apis.chat import ChatExchange
from effort.serve.apis.completions import TextExchange
from effort.serve.apis.responses import ResponsesExchange
from effort.serve.apis.responses_input import ResponseStore
from effort.serve.failures import ApiError
from effort.serve.fields import Json
from effort.serve.jobs import Dispatcher, Job
from effort.serve.service import Service

LISTED_EFFORTS = (0.75, 0.5, 0.375)
_SECONDS_BETWEEN_KEEPALIVES = 5  # a stream may wait in the queue for longer than a client would

Read = TypeVar("Read")
Reader = Callable[[Service, bytes], Read]  # it checks a request's body, and tokenizes its prompt


@dataclass(frozen=True)
class Rules:
    """Who may ask, and how much."""

    api_key: str | None
    allowed_origins: Sequence[str]
    max_body_bytes: int
    max_queue: int  # the requests that wait behind those being answered
    send_timeout: float  # the seconds for which a client may leave its response unread
    allowed_hosts: Sequence[str] = ()  # besides `localhost` and any numeric address

    def refusal(self, request: Request) -> str | None:
        """Why a request may be a web page's.

        A page sends its `Origin`, unless its own name resolves to this machine. Then that name
        is the `Host`.
        """
        origin = request.headers.get("origin")
        if origin is not None and {origin.lower(), "*"}.isdisjoint(self.allowed_origins):
            return f"the origin {origin:.100} is not allowed: add it to --allowed-origins"
        host = re.sub(r":\d*$", "", request.headers.get("host", "localhost")).lower()
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(host.strip("[]"))
            return None
        if host != "localhost" and {host, "*"}.isdisjoint(self.allowed_hosts):
            return f"the host {host:.100} is not allowed: add it to --allowed-hosts"
        return None


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _from_anthropics_client(request: Request) -> bool:
    return request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        error = ApiError(message, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = failures.unexpected()
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    api = messages.MessagesExchange if _from_anthropics_client(request) else Exchange
    return _json(api.error_body(error), error.status, headers)


class Api:
    def __init__(self, service: Service, dispatcher: Dispatcher, rules: Rules) -> None:
        self._service, self._dispatcher, self._rules = service, dispatcher, rules
        self._created, self._admitted = int(time.time()), 0
        self._readers = ThreadPoolExecutor(2)  # a short request passes one with a long prompt

    def app(self) -> ASGIApp:
        adapters: dict[str, Reader[Exchange]] = {
            "/v1/chat/completions": ChatExchange,
            "/chat/completions": ChatExchange,
            "/v1/completions": TextExchange,
            "/v1/responses": functools.partial(ResponsesExchange, ResponseStore()),
            "/v1/messages": messages.MessagesExchange,
        }
        routes = [
            *(
                Route(path, functools.partial(self._answer, adapter), methods=["POST"])
                for path, adapter in adapters.items()
            ),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _failed)
        app = Starlette(routes=routes, exception_handlers=handlers)
        shared = CORSMiddleware(app, self._rules.allowed_origins, ["*"], allow_headers=["*"])

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._rules.refusal(request := Request(scope))
            answer = await _failed(request, ApiError(refusal, status=403)) if refusal else shared
            await answer(scope, receive, send)

        return guarded

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        name = self._service.name
        names = [name, *(f"{name}:{effort}" for effort in LISTED_EFFORTS)]
        data: Json = {"data": [self._model(name, request) for name in names]}
        if asked := request.path_params.get("name"):
            model = self._model(self._service.resolve(asked)[0], request)
            return _json(model | data)  # mlx-lm's clients read the list here
        if _from_anthropics_client(request):
            return _json(data | {"has_more": False, "first_id": names[0], "last_id": names[-1]})
        return _json({"object": "list"} | data)

    def _model(self, name: str, request: Request) -> Json:
        if _from_anthropics_client(request):
            created = datetime.fromtimestamp(self._created, UTC).isoformat()
            known = {"display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, "type": "model"} | known
        return {"id": name, "object": "model", "created": self._created, "owned_by": "effort"}

    async def _count_tokens(self, request: Request) -> Response:
        body = await self._body(request)
        with self._admitting():
            return _json(await self._read(messages.count_tokens, body))

    def _check_key(self, request: Request) -> None:
        if (key := self._rules.api_key) is None:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        if not any(
            hmac.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in given
        ):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        self._check_key(request)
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

    @contextlib.contextmanager
    def _admitting(self) -> Iterator[None]:
        if self._admitted >= self._service.engine.max_sequences + self._rules.max_queue:
            message = f"the queue of {self._rules.max_queue} is full: try again shortly"
            raise ApiError(message, status=503, code="queue_full")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def _read(self, reader: Reader[Read], body: bytes) -> Read:
        """A pool keeps a cancelled job until its turn comes, so the job's body is taken from it."""
        held = [body]
        try:
            job = self._readers.submit(lambda: reader(self._service, held.pop()))
            return await asyncio.wrap_future(job)
        finally:
            held.clear()

    async def _answer(self, adapter: Reader[Exchange], request: Request) -> ASGIApp:
        """The response is bare ASGI, since it has to hear a client hang up before it is sent."""
        return lambda _, __, send: self._race(adapter, request, send)

    async def _race(self, adapter: Reader[Exchange], request: Request, send: Send) -> None:
        body = await self._body(request)
        with self._admitting():
            replying = asyncio.create_task(self._reply(adapter, body, request, send))
            hung_up = asyncio.ensure_future(request.receive())  # nothing else follows the body
            try:
                await asyncio.wait((replying, hung_up), return_when=asyncio.FIRST_COMPLETED)
                if replying.done():
                    replying.result()
            finally:
                replying.cancel()
                hung_up.cancel()
                del replying, body  # an exception's traceback would hold them in a cycle

    async def _reply(
        self, adapter: Reader[Exchange], body: bytes, request: Request, send: Send
    ) -> None:
        exchange = await self._read(adapter, body)
        job = Job(exchange.name, exchange.completion, exchange.stream)
        self._dispatcher.add(job)
        try:
            if exchange.stream:
                headers = {"Cache-Control": "no-cache"}
                events = _server_sent_events(exchange, job)
                stream = StreamingResponse(events, 200, headers, "text/event-stream")
                await stream.stream_response(send)
            else:
                while not await _pass_on_events(exchange, job):
                    pass
                if job.error:
                    raise job.error
                await _json(exchange.finish())(request.scope, request.receive, send)
        finally:
            self._dispatcher.abandon(job)


async def _pass_on_events(exchange: Exchange, job: Job) -> bool:
    """Waits for some. True once the job has no more."""
    await job.news.wait()
    job.news.clear()
    done = job.done
    for _ in range(len(job.events)):
        exchange.add(*job.events.popleft())
    return done


async def _server_sent_events(exchange: Exchange, job: Job) -> AsyncIterator[str]:
    """Events that the client is not shown, as while a long call is written, keep nothing alive."""
    done, sent = False, time.monotonic()
    while not done:
        if text := exchange.written():
            yield text
            sent = time.monotonic()
        try:
            async with asyncio.timeout(sent + _SECONDS_BETWEEN_KEEPALIVES - time.monotonic()):
                done = await _pass_on_events(exchange, job)
        except TimeoutError:
            yield exchange.keepalive
            sent = time.monotonic()
    if job.error:
        exchange.fail(job.error)
    else:
        exchange.finish()
    yield exchange.written()

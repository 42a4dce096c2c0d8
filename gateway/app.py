"""The gateway's calls: who may make them, and how decisions and errors look in JSON."""

import hmac
import re
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from brigand.common.errors import AccessError, BrigandError, InputError, NotFoundError
from brigand.gateway import messages, openapi
from brigand.gateway.agents import AgentPool
from brigand.gateway.messages import MalformedError, parsed
from brigand.gateway.metrics import Metrics

MAX_BODY_BYTES = 256 * 2**10
_NO_CONTEXT = messages.EvaluationContext.model_validate({})
_JSON = (b"content-type", b"application/json")
_HEADERS_OF_STATUS = {
    401: [(b"www-authenticate", b"Bearer")],
    405: [(b"allow", b"POST")],
    503: [(b"retry-after", b"1")],
}

Answer = tuple[int, dict[str, Any]]


class _Call(NamedTuple):
    label: str
    # Each is first given the name in the path.
    handle: Callable[[str, bytes], Awaitable[dict[str, Any]]]
    refuse: Callable[[str, BrigandError], Answer]


class MethodError(BrigandError):
    """The request is no POST."""


class TooLargeError(InputError):
    """The body is past the limit."""


class BulkUnsupportedError(TooLargeError):
    """OpenFeature's call for all flags at once."""


class OriginError(AccessError):
    """The call comes from a web page."""


class Gateway:
    """An ASGI app. `secret` is empty if the server has none. It may be replaced at any time."""

    def __init__(self, pool: AgentPool, secret: str, *, loopback: bool) -> None:
        self._pool, self.secret, self._loopback = pool, secret, loopback
        self._metrics = Metrics(pool)
        calls = {
            openapi.CHOOSE: _Call("choose", self._choose, _problem),
            openapi.REWARD: _Call("reward", self._reward, _problem),
            openapi.EVALUATE: _Call("evaluate", self._evaluate, _evaluation_failure),
            "/ofrep/v1/evaluate/flags": _Call("evaluate", self._evaluate_all, _evaluation_failure),
        }
        self._calls = [(re.compile(path.replace("{name}", "(.*)"), re.DOTALL), call) for path, call in calls.items()]
        routes = [Route("/healthz", _health), Route("/metrics", self._scrape), Route("/openapi.json", _describe)]
        self._others = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_call})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The calls are answered here, since Starlette's routing and responses would cost more than a decision does."""
        for path, call in self._calls:  # noqa: B007
            if found := path.fullmatch(scope["path"]):
                break
        else:
            return await self._others(scope, receive, send)
        started, name = perf_counter(), found[found.lastindex] if found.lastindex else ""
        try:
            if scope["method"] != "POST":
                raise MethodError("this call takes POST, with a JSON body")
            self._authenticate(dict(scope["headers"]))
            status, answer = 200, await call.handle(name, await _body(receive))
        except BrigandError as error:
            status, answer = call.refuse(name, error)
        self._metrics.durations(call.label, status).observe(perf_counter() - started)
        body = to_json(answer)
        headers = [_JSON, (b"content-length", b"%d" % len(body)), *_HEADERS_OF_STATUS.get(status, ())]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    def _authenticate(self, headers: dict[bytes, bytes]) -> None:
        if self.secret:
            offered = headers.get(b"x-api-key") or headers.get(b"authorization", b"").rpartition(b" ")[2]
            if not hmac.compare_digest(offered, self.secret.encode()):
                raise AccessError(
                    "send the header Authorization: Bearer SECRET, with what is between // and @ in agent.url"
                )
        elif b"origin" in headers:
            # Any web site could otherwise have a visitor's browser call a gateway on their machine or network.
            raise OriginError("a gateway with no secret takes no calls from web pages; call it from your service")

    async def _choose(self, name: str, body: bytes) -> dict[str, Any]:
        asked, agent = parsed(messages.ChooseRequest, body), await self._pool.agent(name)
        decision = agent.choose(context=asked.context or None, among=asked.among, previous=asked.previous)
        return {"arm": decision.arm, "probability": decision.probability, "token": decision.token}

    async def _reward(self, _: str, body: bytes) -> dict[str, Any]:
        told = parsed(messages.RewardRequest, body)
        reason = await self._pool.reward(told.token, told.reward)
        return {"accepted": not reason, "reason": reason}

    async def _evaluate(self, name: str, body: bytes) -> dict[str, Any]:
        asked = parsed(messages.EvaluationRequest, body).context or _NO_CONTEXT
        options: dict[str, Any] = {
            "context": asked.features() or None,
            "among": asked.among,
            "previous": asked.previous,
        }
        if asked.targetingKey in (None, ""):
            decision = (await self._pool.agent(name)).choose(**options)
        else:
            decision = await self._pool.choose_for(name, str(asked.targetingKey), **options)
        metadata = {"token": decision.token, "probability": decision.probability}
        return {"key": name, "value": decision.arm, "variant": decision.arm, "reason": "SPLIT", "metadata": metadata}

    async def _evaluate_all(self, _: str, __: bytes) -> dict[str, Any]:
        raise BulkUnsupportedError(
            "flags are evaluated one at a time, since each evaluation counts as a decision; use a server-side provider"
        )

    async def _scrape(self, request: Request) -> Response:
        if not self._loopback:
            try:
                self._authenticate(dict(request.scope["headers"]))
            except AccessError as error:
                return _response(*_problem("", error))
        await self._pool.review()
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


async def _body(receive: Receive) -> bytes:
    body = b""
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise MalformedError("the caller left before it had sent the body")
        body += bytes(message["body"])
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES // 2**10} KiB; send less")
        if not message["more_body"]:
            return body


_STATUSES = {
    MethodError: 405,
    TooLargeError: 413,
    InputError: 400,
    OriginError: 403,
    AccessError: 401,
    NotFoundError: 404,
}


def _problem(_: str, error: BrigandError) -> Answer:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503), {"error": str(error)}


def _evaluation_failure(name: str, error: BrigandError) -> Answer:
    """In the statuses and codes that OpenFeature's protocol allows."""
    status = _problem(name, error)[0]
    code = {400: "INVALID_CONTEXT", 404: "FLAG_NOT_FOUND"}.get(status, "GENERAL")
    code = "PARSE_ERROR" if isinstance(error, MalformedError) else code
    return {413: 400, 503: 500}.get(status, status), {"key": name, "errorCode": code, "errorDetails": str(error)}


def _response(status: int, answer: dict[str, Any]) -> Response:
    response = Response(to_json(answer), status, media_type="application/json")
    response.raw_headers += _HEADERS_OF_STATUS.get(status, ())
    return response


async def _health(_: Request) -> Response:
    """It decides while the server is away, so that is no reason to take it out of service."""
    return _response(200, {"status": "serving"})


async def _describe(_: Request) -> Response:
    return _response(200, openapi.description())


async def _no_such_call(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = _response(error.status_code, {"error": "no such call; the calls are POSTs, listed at /openapi.json"})
    response.headers.update(error.headers or {})
    return response

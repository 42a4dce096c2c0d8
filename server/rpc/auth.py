"""Who may make which call. Every call passes here first, and one with no rule of access is denied."""

import hmac
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from brigand.common.errors import BrigandError
from brigand.common.rpc.channels import status_of
from brigand.common.rpc.methods import Method
from brigand.common.rpc.status import FROM_SERVER, PROTOCOL, PROTOCOL_HEADER, details_of
from brigand.server.identity import Identity

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"})
REFLECTION_PATHS = frozenset(f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha"))


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, identity: Identity, handlers: Mapping[Method[Any, Any], Callable[[Any], Any]]) -> None:
        self._identity = identity
        self._routes = {
            method.path: (method, _handler(method, answer, identity)) for method, answer in handlers.items()
        }

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method in OPEN_PATHS:
            return await continuation(details)
        metadata, identity = dict(details.invocation_metadata), self._identity
        secret = str(metadata.get("authorization", "")).removeprefix("Bearer ").encode()
        if (role := self._role(secret)) is None:
            identity.reload()  # It may have been replaced a moment ago.
            role = self._role(secret)
        if role is None:
            why = "the server refused the secret; copy its current agent.url or admin.url"
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, why)
        if (protocol := str(metadata.get(PROTOCOL_HEADER, PROTOCOL))) != PROTOCOL:
            why = f"the client speaks protocol {protocol:.20} and the server {PROTOCOL}; upgrade the older brigand"
            return _refusal(grpc.StatusCode.UNIMPLEMENTED, why)
        if details.method in REFLECTION_PATHS:
            return await continuation(details)
        if details.method not in self._routes:
            return _refusal(grpc.StatusCode.PERMISSION_DENIED, "this server has no rule of access for that call")
        method, handler = self._routes[details.method]
        if method.admin_only and role != "admin":
            return _refusal(grpc.StatusCode.PERMISSION_DENIED, "only the admin may do that; use the server's admin.url")
        return handler

    def _role(self, secret: bytes) -> str | None:
        identity = self._identity
        if identity.insecure or hmac.compare_digest(secret, identity.admin_secret.encode()):
            return "admin"
        return "agent" if hmac.compare_digest(secret, identity.agent_secret.encode()) else None


def _refusal(status: grpc.StatusCode, why: str) -> Any:
    async def refuse(_: Any, context: Any) -> None:
        await context.abort(status, why, (FROM_SERVER,))

    # As a stream, it is refused before any of its body is read.
    return grpc.stream_stream_rpc_method_handler(refuse)


def _handler(method: Method[Any, Any], answer: Callable[[Any], Any], identity: Identity) -> Any:
    async def unary(request: bytes, context: Any) -> Any:
        try:
            return await answer(method.request.FromString(request))
        except Exception as error:
            await _abort(context, method, error)

    async def streaming(request: bytes, context: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(answer(method.request.FromString(request))) as replies:
                async for reply in replies:
                    yield reply
        except Exception as error:
            await _abort(context, method, error)

    async def conversing(_: Any, context: Any) -> None:
        admitted_under = identity.admin_secret
        while (request := await context.read()) is not grpc.aio.EOF:
            if identity.admin_secret != admitted_under:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the secrets have been replaced")
            await context.write(await unary(request, context))

    if method.conversation:
        return grpc.stream_stream_rpc_method_handler(conversing, None, method.reply.SerializeToString)
    if inspect.isasyncgenfunction(answer):
        return grpc.unary_stream_rpc_method_handler(streaming, None, method.reply.SerializeToString)
    return grpc.unary_unary_rpc_method_handler(unary, None, method.reply.SerializeToString)


async def _abort(context: Any, method: Method[Any, Any], error: Exception) -> None:
    if isinstance(error, BrigandError):
        await context.abort(status_of(error), details_of(error), (FROM_SERVER,))
    if isinstance(error, DecodeError):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"that is not a {method.request.__name__} message")
    log.error("%s failed", method.name, exc_info=error)
    await context.abort(grpc.StatusCode.INTERNAL, f"the server failed on {method.name}; its log has the cause")

"""A client's connection to one server: opened on first use, and opened anew after a failure."""

import logging
import queue
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import grpc

from brigand.common.errors import BrigandError, UnavailableError
from brigand.common.rpc import channels, status
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import JoinUrl, ServerUrl, resolve

log = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")

LONGEST_RETRY_PAUSE_S = 1.0


class _Conversation:
    """A stream that is used as if each request were a call. It ends when its channel closes."""

    def __init__(self, open_stream: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies = open_stream(iter(self._requests.get, None))

    def __call__(self, request: Any) -> Any:
        self._requests.put(request)
        return next(self._replies)

    def end(self) -> None:
        self._requests.put(None)


class _Channel:
    def __init__(self, url: JoinUrl) -> None:
        self.url, self._grpc = url, channels.open_channel(url)
        self._callers: dict[Method[Any, Any], Callable[[Any], Any]] = {}

    def bound(self, kind: str, method: Method[Any, Any]) -> Callable[[Any], Any]:
        """A stream has no deadline: it lasts as long as its agent, and pings tell whether the peer is there."""
        call = getattr(self._grpc, kind)(method.path, method.request.SerializeToString, method.reply.FromString)
        return partial(
            call, timeout=method.deadline_s if kind == "unary_unary" else None, metadata=status.metadata_for(self.url)
        )

    def caller(self, method: Method[Any, Any]) -> Callable[[Any], Any]:
        if method not in self._callers:
            self._callers[method] = (
                _Conversation(self.bound("stream_stream", method))
                if method.conversation
                else self.bound("unary_unary", method)
            )
        return self._callers[method]

    def forget(self, method: Method[Any, Any]) -> None:
        if isinstance(caller := self._callers.pop(method, None), _Conversation):
            caller.end()

    def close(self) -> None:
        self._grpc.close()
        for method in list(self._callers):
            self.forget(method)


class Connection:
    """Safe from many threads, of which one may hold a conversation.

    A URL file is read again at each reconnection, so a replaced secret is picked up.
    """

    def __init__(self, server: ServerUrl) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._channel: _Channel | None = None

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        channel = self._open()
        try:
            reply: Reply = channel.caller(method)(request)
        except (grpc.RpcError, ValueError) as failure:
            channel.forget(method)
            raise self._failed(channel, failure) from None
        return reply

    def stream(self, method: Method[Request, Reply], request: Request) -> Iterator[Reply]:
        channel = self._open()
        try:
            yield from channel.bound("unary_stream", method)(request)
        except (grpc.RpcError, ValueError) as failure:
            raise self._failed(channel, failure) from None

    def close(self) -> None:
        """Calls in flight fail at once. A later call connects again."""
        if channel := self._channel:
            self._drop(channel)

    def _open(self) -> _Channel:
        with self._lock:
            if self._channel is None:
                self._channel = _Channel(resolve(self._server))
            return self._channel

    def _drop(self, channel: _Channel) -> None:
        if self._channel is channel:
            self._channel = None
        channel.close()

    def _failed(self, channel: _Channel, failure: Exception) -> BrigandError:
        if not isinstance(failure, grpc.RpcError):
            return status.unreachable(channel.url.address, "the connection was closed")
        details = failure.details() or ""
        from_server = any(entry.key == status.FROM_SERVER[0] for entry in failure.trailing_metadata() or ())
        # grpcio gives a proxy's HTTP status only in words.
        http = None if from_server else re.search(r"http2 header with status: (\d+)", details)
        ending = status.CallStatus(failure.code().value[0], details, from_server, int(http[1]) if http else 200)
        error = ending.error(channel.url, self._server)
        if status.needs_new_connection(error):
            self._drop(channel)
        return error


def persistently(
    attempt: Callable[[], Outcome],
    *,
    despite: tuple[type[BrigandError], ...] = (UnavailableError,),
    for_s: float = float("inf"),
) -> Outcome:
    """Repeat an attempt until it works, saying once what it waits for."""
    give_up_at, pause, said = time.monotonic() + for_s, 0.02, ""
    while True:
        try:
            return attempt()
        except despite as error:
            if time.monotonic() >= give_up_at:
                raise
            if str(error) != said:
                log.warning("%s; waiting", said := str(error))
        # Uneven pauses keep a fleet from knocking all at once.
        time.sleep(pause * _JITTER.uniform(0.5, 1))
        pause = min(2 * pause, LONGEST_RETRY_PAUSE_S)


_JITTER = random.SystemRandom()

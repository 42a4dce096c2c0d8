"""The pages' socket, and the terms on which it is open. It needs no web library, so it opens at no cost."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

from brigand.common.errors import ConflictError
from brigand.common.rpc.urls import split_address

DEFAULT_PORT = 7071


class HttpListener:
    """`wanted` is HOST:PORT, or True for the host of `listen` and the usual port, or any if that is taken."""

    def __init__(self, wanted: str | bool, listen: str, *, insecure: bool) -> None:
        host = listen.rpartition(":")[0]
        choices = [wanted] if isinstance(wanted, str) else [f"{host}:{DEFAULT_PORT}", f"{host}:0"]
        self.socket = _listening(choices)
        bound, self.port = self.socket.getsockname()[:2]
        self.address = f"{choices[0].rpartition(':')[0]}:{self.port}"
        self.loopback = ipaddress.ip_address(bound).is_loopback
        # Whether it takes TLS and the secret.
        self.secured = not (self.loopback or insecure)

    async def first_connection(self) -> None:
        """Return once a connection is waiting to be accepted."""
        loop, waiting = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket, waiting.set)
        try:
            await waiting.wait()
        finally:
            loop.remove_reader(self.socket)

    def close(self) -> None:
        self.socket.close()


def _listening(choices: list[str]) -> socket.socket:
    for host, port in map(split_address, choices):
        with suppress(OSError, UnicodeError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    raise ConflictError(f"cannot serve pages on {choices[0]}: it is in use, or is not this machine's")

"""Join URLs: one string that holds a server's address, a secret, and how to recognize its certificate."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from brigand.common.errors import InputError, UnavailableError

DEFAULT_LISTEN = "127.0.0.1:7070"
SECURE, INSECURE = "brigand://", "brigand+insecure://"
ADMIN_PREFIX, AGENT_PREFIX = "admin-", "agent-"

ServerUrl = str | os.PathLike[str]


def derived(secret: str, purpose: str) -> bytes:
    """A key that the holder of `secret` can work out, and from which `secret` cannot be."""
    return hashlib.blake2b(secret.encode(), digest_size=24, person=purpose.encode()).digest()


def agent_secret(secret: str) -> str:
    return AGENT_PREFIX + derived(secret, "agent").hex() if secret.startswith(ADMIN_PREFIX) else secret


def token_key(secret: str) -> bytes:
    """Known from either join URL, so that a process can sign tokens before it has ever reached the server."""
    return derived(agent_secret(secret), "token")


@dataclass(frozen=True)
class JoinUrl:
    address: str  # HOST:PORT
    # Empty for a server started with --insecure, which speaks plain text.
    secret: str = field(default="", repr=False)
    # The certificate's SHA-256. Empty if it is to be checked by host name instead.
    fingerprint: str = ""

    def reveal(self) -> str:
        if not self.secret:
            return INSECURE + self.address
        return f"{SECURE}{self.secret}@{self.address}" + (f"/{self.fingerprint}" if self.fingerprint else "")

    @property
    def host_and_port(self) -> tuple[str, int]:
        return split_address(self.address)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"an address must be HOST:PORT, as in 127.0.0.1:7070, not {address!r:.80}")
    return host.strip("[]"), int(port)


def server_or_default(server: ServerUrl | None) -> ServerUrl:
    if server := server or os.environ.get("BRIGAND_SERVER"):
        return server
    raise InputError("no server given: pass --server with a join URL or a file that holds one, or set BRIGAND_SERVER")


def resolve(server: ServerUrl) -> JoinUrl:
    """A join URL, or a file that holds one. No message repeats the text, which may hold a secret."""
    text = os.fspath(server).strip()
    if "://" not in text and "@" not in text:
        from brigand.common.spec.tables.text import read_text

        if not Path(text).exists():
            shown = "that" if AGENT_PREFIX in text or ADMIN_PREFIX in text else text
            raise UnavailableError(f"there is no file {shown}; `brigand server --data DIR` writes DIR/agent.url")
        text = read_text(Path(text)).strip()
    try:
        parts = urlsplit(text)
        address, fingerprint = parts.netloc.rpartition("@")[2], parts.path.strip("/")
        if parts.hostname and parts.port and text.isascii() and text.isprintable():
            if text.startswith(INSECURE):
                return JoinUrl(address)
            if text.startswith(SECURE) and parts.username and len(fingerprint) in (0, 64):
                return JoinUrl(address, parts.username, fingerprint)
    except ValueError:
        pass
    raise InputError("that is not a whole join URL; copy the line in the server's agent.url or admin.url")

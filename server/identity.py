"""A server's certificate and secrets, made at first start and kept in its data folder, and the join URLs they give."""

import datetime
import json
import secrets
import ssl
import time
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from brigand.common.errors import InputError
from brigand.common.files import write_private
from brigand.common.limits import MAX_SECONDS
from brigand.common.live.deduplication import DELIVERY_GRACE_S
from brigand.common.rpc.tls import CERTIFICATE_NAME, fingerprint_of
from brigand.common.rpc.urls import ADMIN_PREFIX, JoinUrl, agent_secret, derived, resolve, token_key

SECRETS_FILE, CERTIFICATE_FILE, KEY_FILE = "secrets.json", "certificate.pem", "key.pem"
# The address on this machine, and the fingerprint of whichever certificate is served. It holds no secret.
HEALTH_FILE = "health.url"
# The longest reward window, and the time in which a reward may then still arrive.
LONGEST_TOKEN_LIFE_S = MAX_SECONDS + DELIVERY_GRACE_S
# The file that holds the link to the pages, and the query parameter in which that link carries their secret.
PAGE_FILE, PAGE_KEY = "page.url", "key"


def _make_certificate(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
    # It is trusted by fingerprint, so its dates need only never get in the way, whatever the clocks say.
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(),
        datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31),
    )  # fmt: skip
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), critical=False)
    pem = serialization.Encoding.PEM
    write_private(
        folder / KEY_FILE, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_private(folder / CERTIFICATE_FILE, builder.sign(key, hashes.SHA256()).public_bytes(pem))


def _write_secrets(folder: Path, retired_at: dict[bytes, float]) -> str:
    admin = ADMIN_PREFIX + secrets.token_hex(24)
    former = {"former_token_keys": [key.hex() for key in retired_at], "retired_at": list(retired_at.values())}
    write_private(folder / SECRETS_FILE, json.dumps({"admin": admin} | former).encode())
    return admin


def _read_secrets(folder: Path) -> tuple[str, dict[bytes, float]]:
    """The admin's secret, from which the others derive; and when each key that signed a living token was retired."""
    path = folder / SECRETS_FILE
    try:
        stored = json.loads(path.read_bytes())
        keys = [*map(bytes.fromhex, stored["former_token_keys"])]
        # Format 1 has no times, but was written when the last of its keys was retired.
        times = stored.get("retired_at", [path.stat().st_mtime] * len(keys))
        oldest = time.time() - LONGEST_TOKEN_LIFE_S
        return stored["admin"], {key: when for key, when in zip(keys, times, strict=True) if when > oldest}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it, or delete it to get new secrets") from None


def _write_urls(folder: Path, admin: JoinUrl) -> None:
    write_private(folder / "admin.url", f"{admin.reveal()}\n".encode())
    write_private(folder / "agent.url", f"{replace(admin, secret=agent_secret(admin.secret)).reveal()}\n".encode())


def _page_secret(admin: str) -> str:
    return "page-" + derived(admin, "page").hex()


def _write_page_url(folder: Path, url: str, secret: str) -> None:
    write_private(folder / PAGE_FILE, (f"{url}?{PAGE_KEY}={secret}\n" if secret else f"{url}\n").encode())


def check_data_folder(folder: Path) -> None:
    if not (folder / SECRETS_FILE).exists():
        raise InputError(f"{folder} is not a server's data folder")


def replace_secrets(folder: Path) -> None:
    """New URL files. A running server refuses the old secrets within a second; tokens already out stay good."""
    check_data_folder(folder)
    former, retired_at = _read_secrets(folder)
    admin = _write_secrets(folder, retired_at | {token_key(former): time.time()})
    if (folder / "admin.url").exists() and (url := resolve(folder / "admin.url")).secret:
        _write_urls(folder, replace(url, secret=admin))
    if (folder / PAGE_FILE).exists() and "?" in (link := (folder / PAGE_FILE).read_text()):
        _write_page_url(folder, link.partition("?")[0], _page_secret(admin))


def _curve_of(key: object) -> str:
    return key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else ""


class Identity:
    """`certificate` and `key` are the user's own, if given. With `insecure` there is no TLS and no secret."""

    def __init__(self, folder: Path, certificate: Path | None, key: Path | None, *, insecure: bool) -> None:
        if (certificate is None) != (key is None) or (insecure and certificate):
            raise InputError("give --certificate and --key together, and neither with --insecure")
        self._folder, self.insecure, self._pinned = folder, insecure, certificate is None
        if not (folder / CERTIFICATE_FILE).exists():
            _make_certificate(folder)
        if not (folder / SECRETS_FILE).exists():
            _write_secrets(folder, {})
        self.certificate, self.key = certificate or folder / CERTIFICATE_FILE, key or folder / KEY_FILE
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InputError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its unencrypted key: {error}"
            ) from None
        self._served = x509.load_pem_x509_certificate(self.certificate.read_bytes())
        public = self._served.public_key()
        # With any other, gRPC would start, and then fail every handshake.
        if not (isinstance(public, rsa.RSAPublicKey) or _curve_of(public) in ("secp256r1", "secp384r1")):
            raise InputError(f"gRPC cannot serve the kind of key in {self.key}; use RSA, or ECDSA on P-256 or P-384")
        self.reload()

    def reload(self) -> None:
        self.admin_secret, self.retired_at = ("", {}) if self.insecure else _read_secrets(self._folder)
        self.token_keys = [token_key(self.admin_secret), *reversed(self.retired_at)]
        self.agent_secret, self.page_secret = agent_secret(self.admin_secret), _page_secret(self.admin_secret)

    def publish(self, address: str, local_address: str) -> None:
        fingerprint = fingerprint_of(self._served.public_bytes(serialization.Encoding.DER))
        local = JoinUrl(local_address, "" if self.insecure else "health", fingerprint)
        write_private(self._folder / HEALTH_FILE, f"{local.reveal()}\n".encode())
        _write_urls(self._folder, JoinUrl(address, self.admin_secret, fingerprint if self._pinned else ""))

    def publish_pages(self, url: str, *, with_secret: bool) -> None:
        _write_page_url(self._folder, url, self.page_secret if with_secret else "")

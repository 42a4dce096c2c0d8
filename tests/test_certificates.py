"""The user's own certificate, and what the server checks before it starts."""

import datetime
import ipaddress
import os
import resource
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import cli, eventually
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import brigand
from brigand.server.storage.database import open_database

HEALTH = Path(__file__).parents[1] / "deploy/health.py"
OWN = "--certificate", "own.pem", "--key", "own.key"
PEM = serialization.Encoding.PEM


def certify(key):
    """Writes own.key, own.pem with its chain, and the authority as ca.pem and in the folder roots."""
    authority, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(), datetime.timedelta(days=2)
    ca_name, name = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)]) for each in ("ca", "test"))

    def signed(subject, public, extension):
        builder = x509.CertificateBuilder(ca_name, subject, public, x509.random_serial_number(), now - day, now + day)
        return builder.add_extension(extension, False).sign(authority, hashes.SHA256()).public_bytes(PEM)

    ca = signed(ca_name, authority.public_key(), x509.BasicConstraints(True, None))
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    Path("own.pem").write_bytes(signed(name, key.public_key(), hosts) + ca)
    Path("own.key").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    Path("roots").mkdir()
    Path("roots/ca.pem").write_bytes(ca)
    subprocess.run(["openssl", "rehash", "roots"], check=True)


@pytest.mark.parametrize(
    "make_key",
    [lambda: ec.generate_private_key(ec.SECP384R1()), lambda: rsa.generate_private_key(65537, 2048)],
    ids=["P-384", "RSA"],
)
def test_both_transports_check_it_by_host_name_against_the_same_roots(unstarted_server, monkeypatch, make_key):
    certify(make_key())
    server = unstarted_server.start(*OWN)
    assert "not trusted" in cli("status", "--server", server.url, status=1).stderr
    trusting = os.environ | {"SSL_CERT_FILE": "roots/ca.pem"}
    by_other_name = server.url.replace("127.0.0.1", "localhost")
    assert "mismatch" in cli("status", "--server", by_other_name, env=trusting, status=1).stderr

    monkeypatch.setenv("SSL_CERT_DIR", "roots")
    with brigand.Agent("x", ["a"], server.url) as agent:
        agent.reward(agent.choose(), 1)
    assert server.admin.status("x").pulls == {"a": 1}


def test_health_is_checked_whatever_is_served_and_advertised(unstarted_server):
    certify(ec.generate_private_key(ec.SECP256R1()))
    server = unstarted_server.start(*OWN, "--advertise", "hub.example.com:443")
    check = [sys.executable, HEALTH, server.data]
    eventually(lambda: subprocess.run(check).returncode == 0)
    server.kill()
    assert "cannot reach" in subprocess.run(check, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    "key", [ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP521R1())], ids=["Ed25519", "P-521"]
)
def test_a_key_that_grpc_cannot_serve_is_refused_at_start(key):
    certify(key)
    assert "use RSA, or ECDSA on P-256" in cli("server", "--data", "d", *OWN, status=2).stderr
    assert "not a PEM" in cli("server", "--data", "d", "--certificate", "own.key", "--key", "own.pem", status=2).stderr


def test_an_old_sqlite_is_refused_at_start(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(brigand.BrigandError, match=r"needs 3\.35"), brigand.Server("data", listen="127.0.0.1:0"):
        pass


def test_commits_wait_for_the_drive():
    database = open_database(Path("store.sqlite"), [])
    assert [database.execute(f"PRAGMA {name}").fetchone() for name in ("synchronous", "fullfsync")] == [(2,), (1,)]
    database.close()


def test_the_server_raises_its_limit_on_open_files_and_says_when_that_is_too_low(unstarted_server):
    server = unstarted_server.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 900)))
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (900, 900)
    assert "only 900 files may be open" in server.log.read_text()

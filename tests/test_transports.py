"""A connection: through a proxy, over a slow link, and from several threads and processes."""

import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import eventually, free_port

import brigand
from brigand.common.rpc import methods
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.urls import resolve
from brigand.proto.control_pb2 import ListRequest, StopRequest
from brigand.proto.rounds_pb2 import JoinRequest, Report

NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_body_temp_path .;
    server {{
        listen 127.0.0.1:{port} http2;
        location / {{ grpc_pass grpc://{server}; }}
        location /brigand.v1.Admin/ {{ return 403; }}
    }}
}}
"""


def is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def nginx(unstarted_server, spawn):
    if not shutil.which("nginx"):
        pytest.skip("there is no nginx")
    server, port = unstarted_server.start("--insecure"), free_port()
    Path("nginx.conf").write_text(NGINX.format(port=port, server=server.address))
    process = spawn("-p", Path.cwd(), "-c", "nginx.conf", command=["nginx"])
    eventually(lambda: is_open(port))
    process.url = f"brigand+insecure://127.0.0.1:{port}"
    yield process
    process.terminate()
    process.wait()


def test_a_proxys_refusal_gives_its_http_status(nginx, unstarted_server):
    with closing(Connection(nginx.url)) as connection:
        with pytest.raises(brigand.UnavailableError, match="HTTP status 403"):
            connection.call(methods.STOP, StopRequest())
        assert not connection.call(methods.LIST, ListRequest()).entries
        unstarted_server.kill()
        with pytest.raises(brigand.UnavailableError, match="HTTP status 502"):
            connection.call(methods.LIST, ListRequest())


def test_a_proxys_reload_is_no_outage(nginx):
    workers = Path(f"/proc/{nginx.pid}/task/{nginx.pid}/children")
    with closing(Connection(nginx.url)) as connection:
        connection.call(methods.LIST, ListRequest())
        before = set(workers.read_text().split())
        nginx.send_signal(signal.SIGHUP)
        eventually(lambda: not before & set(workers.read_text().split()))
        assert not connection.call(methods.LIST, ListRequest()).entries


def test_an_error_that_quotes_a_very_long_name_arrives_with_its_fix(server):
    server.admin.create("x", arms=["a"], algorithm="pooled")
    with (
        closing(Connection(server.admin_file)) as connection,
        pytest.raises(brigand.InputError, match="lists its arms"),
    ):
        connection.call(methods.STOP, StopRequest(experiment="x", winner="🎲" * 20_000))


def test_a_call_that_is_held_holds_up_no_other_and_ends_for_good_when_the_connection_is_closed(server):
    server.admin.create("x", agents=2)
    with closing(Connection(server.url)) as connection, ThreadPoolExecutor(1) as thread:
        seat = connection.call(methods.JOIN, JoinRequest(experiment="x", request=1))
        report = Report(experiment=seat.definition.uid, member=seat.member)
        held = thread.submit(connection.call, methods.EXCHANGE, report)
        eventually(lambda: connection._busy)
        assert connection.call(methods.LIST, ListRequest()).entries
        assert not held.done()
        connection.close()
        with pytest.raises(brigand.UnavailableError):
            held.result(60)
        assert connection.call(methods.LIST, ListRequest()).entries


FORKS = """
import os, socket, sys, threading
import brigand
from brigand.common.rpc import http2

client, exchange, used = brigand.Client(sys.argv[1]), http2.Session.exchange, []
held = threading.Event()

def noted(session, *arguments):
    used.append(session)
    if threading.current_thread() is not threading.main_thread():
        held.set()
        threading.Event().wait()
    return exchange(session, *arguments)

http2.Session.exchange = noted
threading.Thread(target=client.experiments, daemon=True).start()
held.wait()
client.experiments()
if not os.fork():
    socket.socket.shutdown = lambda *_: os._exit(2)  # It would cut off the parent's call too.
    client.experiments()
    client.close()
    os._exit(used[2] in used[:2])
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_uses_and_closes_a_client_without_touching_its_parents_sockets(server):
    done = subprocess.run([sys.executable, "-c", FORKS, server.url], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def slow_url(server):
    """The server's, over 2 Mbit/s each way, with queues as deep as the kernel likes."""
    url = resolve(server.url)

    def carry(source, sink):
        with suppress(OSError), source:
            while chunk := source.recv(12_500):
                sink.sendall(chunk)
                time.sleep(len(chunk) / 250_000)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(url.host_and_port)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield replace(url, address=f"127.0.0.1:{listener.getsockname()[1]}").reveal()


@pytest.mark.slow
def test_200_000_arms_cross_a_slow_link_both_ways(server, slow_url):
    arms = [f"the-arm-numbered-{number:06}" for number in range(200_000)]
    with brigand.Client(slow_url) as client:
        client.create("x", arms=arms, algorithm="pooled")
    with brigand.Agent("x", server=slow_url) as agent:
        eventually(lambda: agent.status().connected, seconds=200)
        assert len(agent.status().arms) == len(arms)

"""Exact totals wherever an Agent is deployed, on the real programs."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import pytest
from conftest import eventually, free_port

from brigand import Agent

APP = """
import os
from brigand import Agent

agent = Agent("x", [f"arm-{number}" for number in range(50)], os.environ["SERVER"])
agent.reward(agent.choose(), 0)  # Before any fork, so it must count once for each import.

def serve():
    decision, other = agent.choose(), agent.choose()
    agent.reward(decision, 1)
    agent.reward(other.token, 1)
    return f"{os.getpid()} {decision.arm} {other.arm}".encode()

def wsgi(request, respond):
    respond("200 OK", [])
    return [serve()]

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": serve()})
"""
UWSGI = [str(Path(sys.executable).with_name("pyuwsgi")), "--http-socket", "{address}", "--module", "app:wsgi"]
GUNICORN = [sys.executable, "-m", "gunicorn", "--bind", "{address}", "--workers", "2"]
UVICORN = [sys.executable, "-m", "uvicorn", "--port", "{port}", "app:asgi"]
# Each command, and how often it imports the app.
SERVERS = {
    "uwsgi": ([*UWSGI, "--master", "--processes", "2", "--die-on-term"], 1),
    "uwsgi, lazy": ([*UWSGI, "--master", "--processes", "2", "--threads", "2", "--lazy-apps", "--die-on-term"], 2),
    "uwsgi, no master": ([*UWSGI, "--die-on-term"], 1),
    "uvicorn": (UVICORN, 1),
    "uvicorn, workers": ([*UVICORN, "--workers", "2"], 2),
    "gunicorn": ([*GUNICORN, "--preload", "app:wsgi"], 1),
    "gunicorn, gevent": ([*GUNICORN, "-k", "gevent", "app:wsgi"], 2),
    "gunicorn, gevent, preloaded": ([*GUNICORN, "-k", "gevent", "--preload", "app:wsgi"], 1),
    "gunicorn, uvicorn": ([*GUNICORN, "-k", "uvicorn_worker.UvicornWorker", "--preload", "app:asgi"], 1),
}


def totals(server):
    result = server.admin.status("x")
    assert not result.refused
    return sum(result.pulls.values()), +Counter(result.rewards)


def listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def write(name, source):
    Path(name).write_text(textwrap.dedent(source))
    return name


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVERS)
def test_a_web_server_that_is_stopped_has_stored_every_reward(server, spawn, name):
    (command, imports), port = SERVERS[name], free_port()
    write("app.py", APP)
    with Path("web.log").open("w") as log:
        web = spawn(
            command=[part.format(address=f"127.0.0.1:{port}", port=port) for part in command],
            env=os.environ | {"SERVER": str(server.agent_file), "HOME": str(Path.cwd())},
            stdout=log,
            stderr=log,
        )
    by_worker = defaultdict(list)

    def get():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", "/")
            worker, *arms = connection.getresponse().read().decode().split()
            by_worker[worker] += arms

    try:
        eventually(lambda: listening(port))
        eventually(lambda: server.admin.experiments() and totals(server)[0] >= imports)
        for _ in range(100):
            get()
    finally:
        web.terminate()
        web.wait(60)
    assert "Traceback" not in Path("web.log").read_text(), Path("web.log").read_text()
    assert totals(server) == (200 + imports, Counter(arm for arms in by_worker.values() for arm in arms))
    openings = [tuple(arms[:6]) for arms in by_worker.values()]
    assert len(set(openings)) == len(openings)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_children_of_multiprocessing_store_every_reward(server, method):
    source = """
        import multiprocessing, sys
        from brigand import Agent

        agent = Agent("x", ["a"], sys.argv[1])

        def work(count):
            for _ in range(count):
                agent.reward(agent.choose(), 1)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[2])
            child = context.Process(target=work, args=[200])
            child.start()
            with context.Pool(1) as pool:  # It ends its workers with SIGTERM.
                pool.map(work, [100, 100])
            child.join()
    """
    subprocess.run([sys.executable, write("main.py", source), server.url, method], check=True, timeout=100)
    assert totals(server) == (400, {"a": 400})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_ends_although_its_main_thread_misses_sigterm(server, method):
    source = """
        import multiprocessing, signal, sys, threading
        from brigand import Agent

        agent = Agent("x", ["a"], sys.argv[1])

        def work(ready):
            agent.flush()
            agent.reward(agent.choose(), 1)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Another thread takes it.
            threading.Timer(0.5, ready.set).start()
            threading.Event().wait(50)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[2])
            child = context.Process(target=work, args=[ready := context.Event()])
            child.start()
            ready.wait()
            child.terminate()
            child.join(20)
            child.kill()
            assert child.exitcode in (128 + signal.SIGTERM, -signal.SIGTERM)
    """
    subprocess.run([sys.executable, write("main.py", source), server.url, method], check=True, timeout=100)
    assert totals(server) == (1, {"a": 1})


def test_a_fork_that_python_is_not_told_of_gets_its_own_identity(server):
    source = """
        import ctypes, os, sys
        from brigand import Agent

        agent = Agent("x", ["a"], sys.argv[1])
        for _ in range(500):
            agent.reward(agent.choose(), 0)
        agent.flush()
        inherited = agent.choose()
        if child := ctypes.PyDLL(None).fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            agent.reward(inherited, 1)
            agent.reward(agent.choose(), 1)
            agent.close()
            os._exit(0)
    """
    subprocess.run([sys.executable, write("main.py", source), server.url], check=True, timeout=100)
    assert totals(server) == (502, {"a": 2})
    assert server.admin.status("x").decisions == {"a": 502}


@pytest.mark.parametrize("own_handler", [False, True])
def test_sigterm_still_ends_a_program_and_loses_nothing(server, spawn, own_handler):
    source = """
        import signal, sys, time
        from brigand import Agent

        if sys.argv[2] == "True":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        agent = Agent("x", ["a"], sys.argv[1])
        agent.choose()
        agent.flush()
        agent.reward(agent.choose().token, 1)
        print(flush=True)
        time.sleep(100)
    """
    program = spawn(write("main.py", source), server.url, own_handler, command=[sys.executable])
    program.stdout.readline()
    program.terminate()
    assert program.wait(60) == (7 if own_handler else -signal.SIGTERM)
    with Agent("x", server=server.url):  # On a busy machine it may have been saved instead.
        pass
    assert totals(server) == (1, {"a": 1})


NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr; worker_shutdown_timeout 1s; events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port} http2; location / {{ grpc_pass grpc://{upstream}; }} }}
}}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_reloads_of_nginx_under_load_lose_nothing(unstarted_server, spawn, tmp_path, caplog):
    server, port = unstarted_server.start("--insecure"), free_port()
    (tmp_path / "nginx").mkdir()
    Path("nginx.conf").write_text(NGINX.format(folder=tmp_path / "nginx", port=port, upstream=server.address))
    nginx = spawn("-e", "stderr", "-c", tmp_path / "nginx.conf", command=["nginx"], stderr=subprocess.DEVNULL)
    chosen, done = Counter(), threading.Event()

    def workers():
        return Path(f"/proc/{nginx.pid}/task/{nginx.pid}/children").read_text().split()

    def load():
        while not done.is_set():
            decisions = [agent.choose() for _ in range(20)]
            for number, decision in enumerate(decisions):
                agent.reward(decision.token if number % 2 else decision, 1)
            chosen.update(decision.arm for decision in decisions)
            agent.flush()

    try:
        eventually(lambda: listening(port))
        with Agent("x", ["a", "b"], f"brigand+insecure://127.0.0.1:{port}") as agent:
            thread = threading.Thread(target=load)
            thread.start()
            for _ in range(3):
                before = eventually(workers)
                nginx.send_signal(signal.SIGHUP)
                eventually(lambda before=before: not set(before) & set(workers()))
            done.set()
            thread.join()
            nginx.send_signal(signal.SIGHUP)
            eventually(lambda: len(workers()) > 1)
            for decision in [agent.choose(["a"]) for _ in range(50)]:
                agent.reward(decision.token, 1)
    finally:
        done.set()
        nginx.terminate()
        nginx.wait()
    result = server.admin.status("x")
    assert Counter(result.rewards) == Counter(result.pulls) == chosen + Counter(a=50)


WORKER = """
    import json, os, sys, warnings
    from collections import Counter
    import brigand.agent.live.agent
    from brigand import Agent

    warnings.simplefilter("ignore")
    # Each line is a token to reward. Forking a worker for it spares the test its imports.
    for line in sys.stdin:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            print(flush=True)
            continue
        agent, chosen = Agent("x", ["a", "b", "retired"], sys.argv[1]), Counter()
        for _ in range(20):
            decision = agent.choose()
            agent.reward(decision, 1)
            chosen[decision.arm] += 1
        if line.strip():
            agent.reward(line.strip(), 1)
        late = agent.choose()
        print(json.dumps([chosen, late.arm, late.token]), flush=True)
        agent.close(0.2)
        os._exit(0)
"""


@pytest.mark.slow
def test_fifty_rolling_restarts_with_the_server_down_half_the_time(server, spawn):
    server.admin.create("x", arms=["a", "b", "retired"], algorithm="pooled")
    server.admin.change_arms("x", retire=["retired"])
    Agent("x", server=server.agent_file).close()
    options = {"command": [sys.executable], "stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    hosts = [spawn(write("worker.py", WORKER), server.agent_file, **options) for _ in range(2)]
    chosen, late = Counter(), [(None, "")] * 2
    for restart in range(25):
        if restart in (3, 16):
            server.kill()
        if restart in (10, 22):
            server.start()
        for host, (arm, token) in zip(hosts, reversed(late), strict=True):
            print(token, file=host.stdin, flush=True)
            chosen.update(filter(None, [arm]))
        for number, host in enumerate(hosts):
            counts, *late[number] = json.loads(host.stdout.readline())
            chosen.update(counts)
        for host in hosts:
            host.stdout.readline()
    Agent("x", server=server.agent_file).close(60)
    result = server.admin.status("x")
    assert (+Counter(result.pulls), result.decisions["retired"], sum(result.decisions.values())) == (chosen, 0, 1050)

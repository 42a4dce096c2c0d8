"""`compose.py ROLE key=value ...` runs a container's `brigand` command with those flags; an empty one is left out.

It adds only what Compose lacks: containers end when `experiment` does, so that `up` returns. That container posts a
notice in a shared volume and holds a lock on it, which goes however it ends.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from brigand.common.errors import BrigandError, ExperimentError, InputError, NotFoundError
from brigand.common.files import write_private
from brigand.common.rpc.client import Client
from brigand.common.spec.options import own_algorithms
from brigand.common.spec.validation import gather_options

DATA, PRIORS, JOIN, CODE, RESULTS = map(Path, ("/data", "/priors", "/join", "/code", "/results"))
LIVE = Path("/live")
NOTICE, AGENT_URL = JOIN / "experiment", JOIN / "agent.url"
POLL_S = 0.1
# Agents also fail when the experiment does, and then its own word on the cause is worth waiting for.
LAST_WORD_S = 5


def server(spec: str = "", **options: object) -> int:
    given = gather_options(spec or None, options)[0]
    code = {"rule": given.get("rule"), "algorithm": ",".join(own_algorithms(given.get("algorithm")))}
    options = {key: value for key, value in (options | code).items() if value}
    options |= {"data": DATA, "listen": "0.0.0.0:7070", "advertise": "server:7070", "pages": "0.0.0.0:7071"}
    experiment_is_over = _when_to_stop_serving()

    def done() -> bool:
        """Never while there is a gateway, which also gets the agents' URL from here."""
        if not _is_locked(LIVE):
            return experiment_is_over()
        if (DATA / "agent.url").exists():
            write_private(LIVE / "agent.url", (DATA / "agent.url").read_bytes())
        return False

    # Compose does not tell a service which profiles are on, so the server starts again if the prior service appears.
    if not _is_locked(PRIORS):
        status = _brigand("server", until=lambda: done() or _is_locked(PRIORS), options=options)
        if status or not _is_locked(PRIORS):
            return status
    return _brigand("server", until=done, options=options | {"priors": PRIORS / "admin.url"})


def priors() -> int:
    _lock(DATA)
    options = {"data": DATA, "listen": "0.0.0.0:7072", "advertise": "priors:7072"}
    return _brigand("family", "serve", until=_when_to_stop_serving(), options=options)


def gateway() -> int:
    _lock(LIVE)
    _wait(until=(LIVE / "agent.url").exists)
    options = {"server": LIVE / "agent.url", "listen": "0.0.0.0:7073", "state": LIVE / "state"}
    return _brigand("gateway", "--insecure", until=lambda: False, options=options)


def agent(spec: str = "", **options: object) -> int:
    notice, alive, status = Notice(), _lock(JOIN, fcntl.LOCK_SH), 0
    _wait(until=lambda: notice.is_over() or bool(notice.name))
    if notice.name:
        status = _brigand("agent", notice.name, spec, until=notice.is_over, options=options | {"server": AGENT_URL})
    if status:
        os.close(alive)
    # `up --exit-code-from experiment` stops everything at the first exit, so that must not be an agent's.
    _wait(until=notice.is_over)
    return 0 if status < 0 else status


def experiment(name: str = "", spec: str = "", **options: object) -> int:
    name, draft = name or time.strftime("%Y%m%d-%H%M%S"), NOTICE.with_suffix(".draft")
    draft.write_text("")
    _lock(draft)
    url, admin_url, page = ((DATA / f"{role}.url").read_text() for role in ("agent", "admin", "page"))
    _write_secret(AGENT_URL, url, owner=DATA)
    notice = draft.replace(NOTICE).open("w", buffering=1)
    _become_the_user()
    admin = Client(admin_url)
    resume = options.pop("resume", "0") != "0"
    if not resume and ((RESULTS / name).exists() or _state(admin, name)):
        raise InputError(f"there has been an experiment {name}; give EXPERIMENT another name or none, or set RESUME=1")
    _write_secret(RESULTS / "page.url", page, owner=RESULTS)
    print(f"Live page: https://{urlsplit(page).netloc} (the link with its secret is in results/page.url)")

    # In a folder of links, so that tables keep their endings, and messages name files as the user knows them.
    os.chdir(tempfile.mkdtemp())
    os.environ["PYTHONPATH"], spec = str(CODE), spec and str(CODE / spec)
    Path("results").symlink_to(RESULTS)
    for table in options.keys() & {"arms", "cases"}:
        options[table] = link = Path(Path(str(options[table])).name)
        link.symlink_to(f"/run/secrets/{table}")
    _write_secret(Path("admin.url"), admin_url, owner=RESULTS)
    options |= {"server": "admin.url", "name": name, "out": Path("results", name), "agents": _agents(spec)}

    silent_since = time.monotonic()

    def agents_failed() -> bool:
        """Also tells them the name, once there is an experiment to join."""
        nonlocal silent_since
        if not notice.tell() and _state(admin, name) in ("waiting", "running"):
            print(name, file=notice)
        silent_since = time.monotonic() if _is_locked(JOIN, against=fcntl.LOCK_EX) else silent_since
        return time.monotonic() - silent_since > LAST_WORD_S

    status = _brigand("run", spec, "--resume" * resume, until=agents_failed, options=options)
    if time.monotonic() - silent_since > LAST_WORD_S:
        raise ExperimentError("every agent has failed; their logs say why")
    return status


def _state(admin: Client, name: str) -> str:
    try:
        return str(admin.status(name).state)
    except NotFoundError:
        return ""


def _agents(spec: str) -> str:
    """Compose has started them all by now, and `--scale` sets no variable. A spec may ask for fewer."""
    try:
        running = len(socket.getaddrinfo("agent", None, socket.AF_INET, socket.SOCK_STREAM))
    except socket.gaierror:
        raise InputError("no agent container is running; AGENTS must be at least 1") from None
    wanted = gather_options(spec or None, {})[0].get("agents", running)
    counts = wanted if isinstance(wanted, list) else [wanted]
    if more := [count for count in counts if isinstance(count, int) and count > running]:
        raise InputError(f"the spec asks for {max(more)} agents, but {running} are running; set AGENTS={max(more)}")
    return ",".join(map(str, counts))


def _become_the_user() -> None:
    user = CODE.stat()
    # The engine makes a missing ./results as root.
    if RESULTS.stat().st_uid == 0:
        os.chown(RESULTS, user.st_uid, user.st_gid)
    os.setgroups([])
    os.setgid(user.st_gid)
    os.setuid(RESULTS.stat().st_uid)


def _write_secret(path: Path, text: str, *, owner: Path) -> None:
    path.touch(0o600)
    path.write_text(text)
    os.chown(path, owner.stat().st_uid, -1)


class Notice:
    """This `up`'s experiment as the other containers see it. It has a name while it runs."""

    def __init__(self) -> None:
        self.name, self._seen = "", False
        started_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        self._started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + started_ticks / os.sysconf("SC_CLK_TCK")

    def is_over(self) -> bool:
        if not NOTICE.exists():
            return False
        # One that nobody holds is an earlier `up`'s, unless it was posted after this container started.
        posted_since, held = NOTICE.stat().st_mtime > self._started, _is_locked(NOTICE)
        self._seen |= held or posted_since
        self.name = NOTICE.read_text().strip() if held else ""
        return self._seen and not held


def _when_to_stop_serving() -> Callable[[], bool]:
    return (lambda: False) if os.environ.get("KEEP_SERVER", "") not in ("", "0") else Notice().is_over


def _lock(path: Path, kind: int = fcntl.LOCK_EX) -> int:
    """Of a file or a folder, until this process ends or closes the descriptor."""
    fcntl.flock(descriptor := os.open(path, os.O_RDONLY), kind)
    return descriptor


def _is_locked(path: Path, against: int = fcntl.LOCK_SH) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, against | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _brigand(*words: str, until: Callable[[], bool], options: dict[str, object]) -> int:
    """Its exit status. Once `until()`, or when this container is stopped, it is asked to end, and waited for."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    with subprocess.Popen(["brigand", *filter(None, words), *flags]) as process:
        try:
            _wait(until=lambda: process.poll() is not None or until())
        finally:
            asked = process.poll() is None
            process.terminate()
    # One that was still starting had no handler for the signal, and has not failed.
    return 0 if asked and process.returncode == -signal.SIGTERM else process.returncode


def _wait(*, until: Callable[[], bool]) -> None:
    while not until():
        time.sleep(POLL_S)


def main(role: str, *settings: str) -> int:
    roles: dict[str, Callable[..., int]] = {
        play.__name__: play for play in (server, priors, gateway, agent, experiment)
    }
    pairs = (setting.split("=", 1) for setting in settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return roles[role](**{key: value for key, value in pairs if value})
    except (BrigandError, OSError) as error:
        print(f"brigand: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

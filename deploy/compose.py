"""What each container of docker-compose.yml runs: `compose.py ROLE key=value ...`, where an empty value is left out.

The `experiment` container posts a notice in a shared volume, and the others end when it does, so that `up` returns.
Containers tell that another lives by its file lock, which goes however it ends, and which needs no network.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import brigand
from brigand.common.errors import BrigandError, ExperimentError, InputError

DATA, PRIORS, JOIN, CODE, RESULTS = map(Path, ("/data", "/priors", "/join", "/code", "/results"))
ARMS, NOTICE, AGENT_URL = Path("/run/secrets/arms"), JOIN / "experiment", JOIN / "agent.url"
POLL_S = 0.1
# Agents also fail when the experiment does, and then the server's word on the cause is worth waiting for.
LAST_WORD_S = 5

Process = subprocess.Popen[bytes]


def server(**options: str) -> int:
    addresses = {"listen": "0.0.0.0:7070", "advertise": "server:7070", "pages": "0.0.0.0:7071"}
    done = _when_to_stop_serving()
    # Compose does not tell a service which profiles are on, so the server starts again if the prior service appears.
    if not _is_held(PRIORS):
        with _brigand("server", data=DATA, **addresses, **options) as process:
            status = _watch(process, until=lambda: done() or _is_held(PRIORS))
        if status is not None or done():
            return status or 0
    with _brigand("server", data=DATA, priors=PRIORS / "admin.url", **addresses, **options) as process:
        return _watch(process, until=done) or 0


def priors() -> int:
    with (
        _holding(DATA),
        _brigand("family", "serve", data=DATA, listen="0.0.0.0:7072", advertise="priors:7072") as process,
    ):
        return _watch(process, until=_when_to_stop_serving()) or 0


def agent(**options: str) -> int:
    notice = Notice()
    with _holding(JOIN, fcntl.LOCK_SH):
        _wait(until=lambda: notice.is_over() or bool(notice.name))
        if notice.is_over():
            return 0
        with _brigand("agent", notice.name, server=AGENT_URL, **options) as process:
            status = _watch(process, until=notice.is_over)
        if not status:
            # `up --exit-code-from experiment` stops everything at the first exit, so that must not be an agent's.
            _wait(until=notice.is_over)
    _wait(until=notice.is_over)
    return status or 0


def experiment(name: str = "", arms: str = "", **options: str) -> int:
    name = name or time.strftime("%Y%m%d-%H%M%S")
    draft = NOTICE.with_suffix(".draft")
    with draft.open("w") as notice, _holding(draft):
        draft.replace(NOTICE)
        url, admin_url, page = ((DATA / f"{role}.url").read_text() for role in ("agent", "admin", "page"))
        _write_secret(AGENT_URL, url, owner=DATA)
        _become_the_user()
        # In the environment, the secret is on no command line.
        os.environ["BRIGAND_SERVER"] = url
        admin = brigand.Client(admin_url)
        if (RESULTS / name).exists() or any(entry.name == name for entry in admin.experiments()):
            raise InputError(f"there has been an experiment {name}; give EXPERIMENT another name, or none")
        try:
            admin.create(name, agents=_count_agents(), arms=ARMS if arms else None, **options)
        except InputError as error:
            raise InputError(str(error).replace(str(ARMS), arms)) from None
        notice.write(name)
        notice.flush()
        _write_secret(RESULTS / "page.url", page, owner=RESULTS)
        print(f"Live page: https://{urlsplit(page).netloc} (the link with its secret is in results/page.url)")
        with admin:
            return _follow(name, admin)


def _follow(name: str, admin: brigand.Client) -> int:
    """Compose stops this container before the agents, so on Ctrl-C they can still hand in what they have."""
    interrupted, status = threading.Event(), None
    signal.signal(signal.SIGTERM, lambda *_: interrupted.set())
    with _brigand("status", name, "--wait") as process, suppress(subprocess.TimeoutExpired):
        _watch(process, until=lambda: interrupted.is_set() or not _is_held(JOIN, fcntl.LOCK_EX))
        if interrupted.is_set():
            admin.stop(name)
        status = process.wait(LAST_WORD_S)
    os.chdir(RESULTS.parent)
    with _brigand("report", name, out=Path(RESULTS.name, name)) as process:
        process.wait()
    if status is None and not interrupted.is_set():
        admin.stop(name)
        raise ExperimentError("every agent has failed; their logs say why")
    return 128 + signal.SIGTERM if interrupted.is_set() else process.returncode or status or 0


def _count_agents() -> int:
    """Compose has started them all by now, and `--scale` sets no variable."""
    try:
        return len(socket.getaddrinfo("agent", None, socket.AF_INET, socket.SOCK_STREAM))
    except socket.gaierror:
        raise InputError("no agent container is running; AGENTS must be at least 1") from None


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
    """This `up`'s experiment as the other containers see it. It has a name once it has been created."""

    def __init__(self) -> None:
        self.name, self._seen = "", False
        started_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        self._started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + started_ticks / os.sysconf("SC_CLK_TCK")

    def is_over(self) -> bool:
        with suppress(FileNotFoundError), NOTICE.open() as notice:
            held = not _can_lock(notice.fileno(), fcntl.LOCK_SH)
            # One that nobody holds is an earlier `up`'s, unless it was posted after this container started.
            self._seen |= held or os.fstat(notice.fileno()).st_mtime > self._started
            self.name = notice.read() if held else ""
            return self._seen and not held
        return False


def _when_to_stop_serving() -> Callable[[], bool]:
    return (lambda: False) if os.environ.get("KEEP_SERVER", "") not in ("", "0") else Notice().is_over


@contextmanager
def _holding(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, kind)
        yield


def _is_held(path: Path, against: int = fcntl.LOCK_SH) -> bool:
    with _opened(path) as descriptor:
        return not _can_lock(descriptor, against)


def _can_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Unlike `open`, this takes a folder too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _brigand(*words: str, **options: object) -> Iterator[Process]:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    with subprocess.Popen(["brigand", *words, *flags]) as process:
        try:
            yield process
        finally:
            process.terminate()


def _watch(process: Process, *, until: Callable[[], bool]) -> int | None:
    """Its exit status, or None if it still runs."""
    _wait(until=lambda: process.poll() is not None or until())
    return process.returncode


def _wait(*, until: Callable[[], bool]) -> None:
    while not until():
        time.sleep(POLL_S)


def main(role: str, *settings: str) -> int:
    roles: dict[str, Callable[..., int]] = {play.__name__: play for play in (server, priors, agent, experiment)}
    pairs = (setting.split("=", 1) for setting in settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return roles[role](**{key: value for key, value in pairs if value})
    except (BrigandError, OSError) as error:
        print(f"brigand: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

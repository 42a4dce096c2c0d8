"""What an Agent keeps on the local disk, in a folder for each server and experiment that only the user can read.

    view            the latest View, dated by when it was heard
    outbox-*        an OutboxState that an Agent could not deliver: at its close, or in an outage
    model           with no server, a SavedModel

Each file is a CRC-32 and a message, and is replaced whole. Any number of processes may share the folder.
"""

import fcntl
import hashlib
import logging
import os
import secrets
import shutil
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

from brigand.agent.live.sync.outbox import Judge, Outbox
from brigand.common.errors import InputError, UnavailableError
from brigand.common.files import write_private
from brigand.common.rpc.urls import ServerUrl, resolve
from brigand.proto.live_pb2 import Answer, Update, View
from brigand.proto.stored_live_pb2 import OutboxState

log = logging.getLogger(__name__)
Stored = TypeVar("Stored", bound=Message)

MAX_OUTBOXES, MAX_OUTBOX_BYTES = 10_000, 256 * 2**20
OUTBOXES_PER_CALL, BYTES_PER_CALL = 50, 4 * 2**20
# A folder in the default place is removed once nothing has been written to it for this long.
ABANDONED_S = 30 * 86_400


def write_file(path: Path, message: Message, *, durable: bool = True, dated: float | None = None) -> None:
    content = message.SerializeToString()
    make_folder(path.parent)
    write_private(path, zlib.crc32(content).to_bytes(4) + content, durable=durable, dated=dated)


def read_file(path: Path, kind: type[Stored]) -> Stored:
    content = path.read_bytes()
    if zlib.crc32(content[4:]).to_bytes(4) != content[:4]:
        raise InputError(f"{path} is damaged; restore it, or delete it to start afresh")
    return kind.FromString(content[4:])


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


class FolderLock:
    """Ends with its process. A forked child's copy never releases it, as that of the filelock package would."""

    def __init__(self, folder: Path, *, wait: bool = True) -> None:
        """Without `wait`, raises BlockingIOError if another holds it."""
        self._file = os.fdopen(os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            self._file.close()
            raise

    def close(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()


def folder_for(root: Path, experiment: str, server: str = "") -> Path:
    return root / hashlib.blake2b(f"{server}\n{experiment}".encode(errors="replace"), digest_size=12).hexdigest()


class LocalState:
    """Of an Agent that has a server. Only `save_outbox` raises if the disk cannot be used.

    Invariant: a saved outbox is sent only under the folder's lock, and only once its file says that it was. So it keeps
    the invariants of `Outbox`, whichever process goes on with it after a crash at any point.
    """

    def __init__(self, root: str | os.PathLike[str] | None, experiment: str, server: ServerUrl) -> None:
        self._prunes, self._root = root is None, _default_root() if root is None else Path(root).absolute()
        # The same server may be named by its URL or by a file, and the file may not exist yet.
        identities = [] if "://" in os.fspath(server) else [str(Path(server).absolute())]
        with suppress(UnavailableError):
            url = resolve(server)
            identities.insert(0, url.fingerprint or url.address)
        self.folders = [folder_for(self._root, experiment, identity) for identity in identities]
        self.restart()

    def restart(self) -> None:
        """For a forked child, which has saved nothing and is sending nothing."""
        # The outboxes that it has saved, with the number of rewards in each.
        self._own: dict[Path, int] = {}
        self._lock: FolderLock | None = None
        self._refused: Counter[str] = Counter()
        self._sending: list[tuple[Path, Outbox, Update]] = []
        self._farewells: list[Update] = []

    def view_heard_at(self) -> float:
        """0 if there is no view, or if the clock has since been set back."""
        with suppress(OSError):
            if (heard_at := (self.folder / "view").stat().st_mtime) <= time.time() + 1:
                return heard_at
        return 0

    def load_view(self) -> View | None:
        with suppress(OSError, InputError):
            return read_file(self.folder / "view", View)
        return None

    def save_view(self, view: View, heard_at: float) -> None:
        with suppress(OSError):
            if heard_at > self.view_heard_at():
                write_file(self.folder / "view", view, durable=False, dated=heard_at)
            if self._prunes:
                self._prunes = False
                _remove_abandoned(self._root)

    @property
    def folder(self) -> Path:
        return self.folders[0]

    def save_outbox(self, state: OutboxState, room: float = 1.0) -> None:
        """Unless that would fill more than the share `room` of the folder."""
        saved = self._outboxes(self.folder)
        if len(saved) >= room * MAX_OUTBOXES or state.ByteSize() + sum(map(_size, saved)) > room * MAX_OUTBOX_BYTES:
            raise OSError(f"{self.folder} holds all that it may")
        path = self.folder / f"outbox-{time.time_ns():020}-{secrets.token_hex(8)}"
        write_file(path, state)
        self._own[path] = Outbox(state, Counter()).rewards() + len(state.unverified)

    def saved_rewards(self) -> int:
        """Of its own, in outboxes that nobody has finished delivering."""
        return sum(rewards for path, rewards in list(self._own.items()) if path.exists())

    def latest_outboxes(self) -> list[OutboxState]:
        """To learn from, not to send."""
        states = []
        for path in self._outboxes(self.folder)[-OUTBOXES_PER_CALL:]:
            with suppress(OSError, InputError):
                states.append(read_file(path, OutboxState))
        return states

    @staticmethod
    def _outboxes(folder: Path) -> list[Path]:
        try:
            return sorted(path for path in folder.iterdir() if path.name.startswith("outbox-"))
        except OSError:
            return []

    def updates(self, judge: Judge) -> tuple[list[Update], bool]:
        """The next step in delivering saved outboxes, and whether none is left for this Agent to wait for.

        Then call `receive`, whatever happens.
        """
        folder = next((folder for folder in self.folders if self._outboxes(folder)), None)
        waiting = False
        if folder:
            try:
                self._begin(folder, judge)
            except BlockingIOError:  # Another process is at it, but may stop before it comes to this one's.
                waiting = any(path.exists() for path in list(self._own))
            except OSError:
                pass
        farewells, self._farewells = self._farewells, []
        return [update for _, _, update in self._sending] + farewells, not (waiting or self._sending)

    def _begin(self, folder: Path, judge: Judge) -> None:
        self._lock, room = FolderLock(folder, wait=False), BYTES_PER_CALL
        for path in self._outboxes(folder)[:OUTBOXES_PER_CALL]:
            try:
                outbox = Outbox(read_file(path, OutboxState), self._refused)
            except InputError:
                log.warning("%s is damaged, so the rewards in it are lost", path)
                path.unlink()
                continue
            outbox.verify(judge)
            update = outbox.update()
            write_file(path, outbox.state)
            self._sending.append((path, outbox, update))
            if (room := room - update.ByteSize()) <= 0:
                break

    def receive(self, answers: list[Answer]) -> Counter[str]:
        """With no answers if the call failed. Returns how many saved rewards were refused, by reason."""
        sent, self._sending = self._sending, []
        with suppress(OSError):
            for (path, outbox, update), answer in zip(sent, answers, strict=False):
                if (error := outbox.acknowledge(update, answer)) and not outbox.registered:
                    log.warning("%d saved rewards are dropped: %s", outbox.rewards(), error)
                    self._refused += Counter(dropped=outbox.rewards())
                elif not outbox.empty:
                    write_file(path, outbox.state)
                    continue
                path.unlink()
                self._own.pop(path, None)
                self._farewells += filter(None, [outbox.farewell()])
        if lock := self._lock:
            self._lock = None
            lock.close()
        refused, self._refused = self._refused, Counter()
        return refused


def experiments_with_outboxes(root: Path | None, server: ServerUrl) -> list[str]:
    """Those of this server. A folder's name is a hash, so the experiment's is read from an outbox."""
    names: dict[Path, str] = {}
    with suppress(OSError):
        for path in (root or _default_root()).absolute().glob("*/outbox-*"):
            with suppress(OSError, InputError):
                names[path.parent] = names.get(path.parent) or read_file(path, OutboxState).register.seed.name
    return [name for folder, name in names.items() if folder in LocalState(root, name, server).folders]


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _default_root() -> Path:
    from platformdirs import user_data_path

    return Path(os.environ.get("BRIGAND_HOME") or user_data_path("brigand")).absolute() / "agents"


def _remove_abandoned(root: Path) -> None:
    for folder in root.iterdir():
        if time.time() - folder.stat().st_mtime > ABANDONED_S:
            shutil.rmtree(folder, ignore_errors=True)

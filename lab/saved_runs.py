"""Where `run` keeps its real calls: in the folder of its report if it has one, and else among the user's data.

Runs of one reward function from one working directory are listed together under the user's data, those with a folder
of their own as links, so that `--resume` finds any of them. No run's calls are ever replaced, and only those
without a folder of their own are ever deleted.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from brigand.common.errors import BrigandError, InputError
from brigand.common.spec.options import Spec
from brigand.lab.home import home
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.search_pb2 import CallsState
from brigand.server.coordinators.calls.resume import obstacle
from brigand.server.storage.store import Store

log = logging.getLogger(__name__)

STORE = "calls.sqlite"
# How many of a function's latest runs are looked at.
LOOK_BACK = 50
# Among the user's data, a run is deleted only if the later ones take this much room, and it has been idle this long.
MOST_BYTES, IDLE_S = 10**9, 30 * 86_400


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    # Of its first experiment.
    definition: Definition
    rewarded: int
    finished: bool


def kept_in(folder: Path) -> SavedRun | None:
    """None unless a call there has given a reward."""
    if not (folder / STORE).exists():
        return None
    with closing(Store(folder / STORE)) as store:
        definitions = [*map(Definition.FromString, store.all_records("definition"))]
        rewarded = sum(CallsState.FromString(state).rewarded for state in store.all_records("calls/state"))
        entries = store.listing("", len(definitions)).entries
    finished = all(entry.state == "finished" for entry in entries) and not all(each.followed_by for each in definitions)
    # A series names its first experiment most briefly.
    first = min(definitions, key=lambda each: len(each.name), default=Definition())
    return SavedRun(folder, first, rewarded, finished) if rewarded else None


@contextmanager
def store_for(spec: Spec, first: Definition, out: Path | None) -> Iterator[Path]:
    """The file for this run's server. If the run is to be resumed, and can be, the earlier one is in it."""
    with ExitStack() as stack:
        runs = _runs_of(spec, needed=out is None)
        earlier = _earlier(runs, first, resume=spec.resume) if runs and not (out and kept_in(out)) else None
        new = runs / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9:09}" if runs else Path()
        folder = out or (earlier.folder if earlier and spec.resume else new)
        folder.mkdir(0o777 if out else 0o700, parents=True, exist_ok=True)
        stack.enter_context(_locked(folder))
        if out and runs and not any(each.resolve() == out.resolve() for each in runs.iterdir()):
            new.symlink_to(out.resolve())
        if kept := kept_in(folder):
            _check_resumes(kept, spec, first)
        else:
            _start_in(folder, earlier if spec.resume else None)
        if spec.resume and (kept := kept or earlier):
            log.warning("going on from %s stored calls", f"{kept.rewarded:,}")
        elif spec.resume:
            log.warning("there is no earlier run to resume, so this one starts afresh")
        elif earlier and not earlier.finished:
            log.warning(
                "an interrupted run has %s calls stored; --resume would go on from them", f"{earlier.rewarded:,}"
            )
        try:
            yield folder / STORE
        finally:
            kept = kept_in(folder)
            if kept and not kept.finished:
                log.warning("%s calls are stored in %s; add --resume to go on from them", f"{kept.rewarded:,}", folder)
            elif not kept and not out:
                shutil.rmtree(folder)
            if runs and not out:
                delete_old_runs(runs.parent)


def delete_old_runs(root: Path) -> None:
    stores = []
    for store in root.glob(f"*/*/{STORE}"):
        with suppress(OSError):  # Another process may be deleting it.
            if not store.parent.is_symlink():
                stores.append((store.stat().st_mtime, store.stat().st_size, store.parent))
    total = 0
    for changed, size, folder in sorted(stores, reverse=True):
        total += size
        if total > MOST_BYTES and time.time() - changed > IDLE_S:
            with suppress(InputError, OSError), _locked(folder):
                shutil.rmtree(folder)
                log.warning("deleted the calls of an old run to make room: %s", folder)


def refuse_to_replace(out: Path | None) -> None:
    """For a run that will write a calls.csv, and does not go on from the one that is there."""
    if out and (out / "calls.csv").exists():
        raise InputError(f"{out / 'calls.csv'} lists the calls of an earlier run; move it, or give another --out")


def _runs_of(spec: Spec, *, needed: bool) -> Path | None:
    function = spec.reward_fn
    if not isinstance(function, str):
        function = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', type(function).__name__)}"
    key = f"{Path.cwd()} {spec.name} {function.rpartition('/./')[2]}".encode(errors="replace")
    try:
        (runs := home() / "runs" / hashlib.sha256(key).hexdigest()[:16]).mkdir(0o700, parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        if needed:
            raise InputError(f"cannot keep the calls ({error}); give --out, or set BRIGAND_HOME to a folder") from None
        return None
    return runs


def _earlier(runs: Path, first: Definition, *, resume: bool) -> SavedRun | None:
    """Of the runs that were interrupted since the last that finished, the one that got furthest; or else that last."""
    interrupted: list[SavedRun] = []
    related = None
    for folder in sorted(runs.iterdir(), reverse=True)[:LOOK_BACK]:
        kept = None
        with suppress(BrigandError if not resume else FileNotFoundError), _locked(folder):
            kept = kept_in(folder.resolve())
        if kept and obstacle(kept.definition, first):
            related = related or (kept if set(kept.definition.arms) & set(first.arms) else None)
        elif kept and kept.finished:
            return max(interrupted, key=lambda each: each.rewarded, default=kept)
        elif kept:
            interrupted.append(kept)
    if related and resume and not interrupted:
        why = obstacle(related.definition, first)
        raise InputError(f"the last run cannot be resumed, since {why}. Without --resume a new one starts")
    return max(interrupted, key=lambda each: each.rewarded, default=None)


def _check_resumes(kept: SavedRun, spec: Spec, first: Definition) -> None:
    if not spec.resume:
        raise InputError(
            f"{kept.folder} holds {kept.rewarded:,} calls of an earlier run; "
            "add --resume to go on from them, or give another --out"
        )
    if why := obstacle(kept.definition, first):
        raise InputError(f"the run in {kept.folder} cannot be resumed, since {why}")
    if kept.definition.name != spec.name:
        raise InputError(f"the run in {kept.folder} cannot be resumed, since its name was {kept.definition.name}")


def _start_in(folder: Path, earlier: SavedRun | None) -> None:
    """A store that is there already holds nothing but failures."""
    if not (folder / STORE).exists():
        refuse_to_replace(folder)
    for leftover in folder.glob(f"{STORE}*"):
        leftover.unlink()
    if earlier:
        # `kept_in` has closed it, which leaves it all in one file.
        Path(shutil.copy(earlier.folder / STORE, folder / f"{STORE}.part")).replace(folder / STORE)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if not folder.exists():  # A link to a folder that has been moved.
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"a run is still going on in {folder.resolve()}") from None
        yield
    finally:
        os.close(descriptor)

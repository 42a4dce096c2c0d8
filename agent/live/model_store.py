"""The model of an Agent that has no server, kept in a folder that several processes may share."""

import secrets
from contextlib import closing
from pathlib import Path

from brigand.agent.live.core import AgentCore
from brigand.agent.live.local_state import FolderLock, folder_for, make_folder, read_file, write_file
from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.tally import Tally
from brigand.common.live.terms import with_arms
from brigand.proto.stored_live_pb2 import SavedModel


class ModelStore:
    """Invariant: while the file's generation is `_generation`, this process's model holds all that the file does.

    It is then saved whole. Otherwise what it has seen since its last save is added to the file's.
    """

    def __init__(self, root: Path, experiment: str) -> None:
        self.path = folder_for(root, experiment) / "model"
        self._generation: int | None = None

    def load(self) -> SavedModel | None:
        try:
            saved = read_file(self.path, SavedModel)
        except (FileNotFoundError, NotADirectoryError):
            return None
        self._generation = saved.generation
        return saved

    def create(self, first: SavedModel) -> SavedModel:
        """This, or what another process has just put there, so that all sign their tokens with one key."""
        make_folder(self.path.parent)
        with closing(FolderLock(self.path.parent)):
            if not self.path.exists():
                write_file(self.path, first)
        return self.load() or first

    def restart(self) -> None:
        """For a forked child, whose model holds evidence that is its parent's to save."""
        self._generation = None

    def save(self, core: AgentCore, now: float) -> None:
        make_folder(self.path.parent)
        with closing(FolderLock(self.path.parent)), core.lock:
            core.collect(now)
            held = read_file(self.path, SavedModel) if self.path.exists() else None
            saved = SavedModel(terms=core.terms, generation=secrets.randbits(64))
            model, deduplicator, whole = core.model, core.deduplicator, not held or held.generation == self._generation
            if held and not whole:
                saved.terms.CopyFrom(with_arms(held.terms, core.terms.definition.arms))
                model = ContextualModel(saved.terms.definition, records=held.records)
                model.add(model.decode(core.model.encode(core.unsent + core.learned_by_token)[0]), now)
                deduplicator = RewardDeduplicator(core.window)
                for records in (held.records, core.deduplicator.records(core.deduplicator.pages)):
                    deduplicator.restore(records)
                deduplicator.expire(now)
            saved.records.update(model.records() | deduplicator.records(deduplicator.pages))
            write_file(self.path, saved)
            self._generation = saved.generation if whole else None
            core.unsent = core.learned_by_token = Tally.EMPTY

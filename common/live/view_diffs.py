"""A view sent as the 8-byte words in which it differs from an earlier one, whatever they mean."""

import hashlib
import zlib

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.proto.live_pb2 import Patch

# A young experiment gets a revision for each hundredth that it grows, so a fleet of 10,000 makes 500 as it joins. An
# Agent whose revision is gone needs a whole view, and a server that sends those falls further behind.
REVISIONS_KEPT = 2_048
WORD_BYTES = 8


def revision_of(content: bytes) -> int:
    """Taken from the content, so that it means the same after a restart or a restore."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


class ViewHistory:
    """Invariant: a word of the latest view that differs from a kept revision's has changed since that one's version."""

    def __init__(self) -> None:
        self._length = self.revision = 0
        self._words, self._changed_in = np.zeros(0, "<u8"), np.zeros(0, np.int64)
        self._version = 0
        self._version_of: dict[int, int] = {}
        self._patches: dict[int, Patch] = {}

    def publish(self, view: bytes) -> None:
        self._version += 1
        words = np.frombuffer(view + bytes(-len(view) % WORD_BYTES), "<u8")
        changed_in, common = np.full(len(words), self._version), min(len(words), len(self._words))
        np.copyto(changed_in[:common], self._changed_in[:common], where=words[:common] == self._words[:common])
        self._length, self.revision, self._words, self._changed_in = len(view), revision_of(view), words, changed_in
        self._version_of[self.revision], self._patches = self._version, {}
        if len(self._version_of) > REVISIONS_KEPT:
            del self._version_of[next(iter(self._version_of))]

    def patch_since(self, revision: int) -> Patch:
        """If that revision is not kept, the patch has every word, and so makes this view of any other."""
        if (version := self._version_of.get(revision, 0)) not in self._patches:
            positions = np.flatnonzero(self._changed_in > version)
            gaps, words = np.diff(positions, prepend=0).astype("<u4"), self._words[positions]
            self._patches[version] = Patch(length=self._length, positions=_deflated(gaps), words=_deflated(words))
        return self._patches[version]


def _deflated(numbers: Array) -> bytes:
    return zlib.compress(numbers.tobytes(), 1)


def _inflated(data: bytes, kind: str) -> Array:
    return np.frombuffer(zlib.decompress(data), kind)


def patched(view: bytes, patch: Patch) -> bytes:
    size = patch.length + -patch.length % WORD_BYTES
    words = np.frombuffer(bytearray(view[:size].ljust(size, b"\0")), "<u8")
    words[_inflated(patch.positions, "<u4").cumsum()] = _inflated(patch.words, "<u8")
    return words.tobytes()[: patch.length]

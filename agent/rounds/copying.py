"""Copying a Worker to another process. Its reward function goes by value, but its random generators must not.

A function from a script or notebook takes its globals along, so every agent would draw the same "random" numbers.
"""

import io
import marshal
import pickle
import random
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from brigand.agent.rounds.worker import Worker


def _module_generators() -> list[object]:
    """Those behind `random.random` and `np.random.random`. Each process has its own."""
    return [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._shared = _module_generators()
        self._named: dict[int, tuple[Any, ...]] = {}

    def reducer_override(self, value: object) -> Any:
        # Newer releases of cloudpickle drop the name of a function's file, which its tracebacks need.
        return (
            (marshal.loads, (marshal.dumps(value),)) if isinstance(value, CodeType) else super().reducer_override(value)
        )

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        """The seed of the copies is drawn from the generator itself, so one that was seeded still repeats."""
        kind = type(value)
        if kind is not random.Random and kind is not np.random.Generator and kind is not np.random.RandomState:
            return None
        if id(value) not in self._named:
            if any(value is each for each in self._shared):
                self._named[id(value)] = "module", int(kind is not random.Random)
            else:
                seed = value.randbytes(16) if isinstance(value, random.Random) else value.bytes(16)  # type: ignore[attr-defined]
                self._named[id(value)] = kind.__name__, int.from_bytes(seed), len(self._named)
        return self._named[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, place: int) -> None:
        super().__init__(file)
        self._place = place
        self._made: dict[tuple[Any, ...], object] = {}

    def persistent_load(self, name: tuple[Any, ...]) -> object:
        if name[0] == "module":
            return _module_generators()[name[1]]
        if name not in self._made:
            rng = np.random.default_rng([self._place, name[1]])
            others = {"Random": random.Random(rng.bytes(16)), "RandomState": np.random.RandomState(rng.bit_generator)}
            self._made[name] = others.get(name[0], rng)
        return self._made[name]


def pack(worker: Worker) -> bytes:
    _Pickler(file := io.BytesIO()).dump(worker)
    return file.getvalue()


def unpack(packed: bytes, place: int) -> Worker:
    """`place` differs between the processes that get a copy."""
    worker: Worker = _Unpickler(io.BytesIO(packed), place).load()
    return worker

"""Where the lab's work is done: on this machine's cores, or on a Ray cluster."""

import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from brigand.common.errors import InputError
from brigand.common.spec.options import Spec
from brigand.lab.worker_pool import LocalWorkerPool, WorkerPool

Outcome = TypeVar("Outcome")

# Starting other processes takes about as long as this much work.
WORTH_SHARING_S = 0.6


class Backend(Protocol):
    # The address at which the site's agents can reach this machine.
    host: str

    def worker_pool(self, agents: int) -> WorkerPool: ...

    def map(self, job: Callable[..., Outcome], arguments: Sequence[tuple[Any, ...]]) -> Iterator[Outcome]:
        """`job(*each)` for each of the arguments, in order."""


class LocalBackend:
    host = "127.0.0.1"

    def worker_pool(self, agents: int) -> WorkerPool:
        return LocalWorkerPool(agents)

    def map(self, job: Callable[..., Outcome], arguments: Sequence[tuple[Any, ...]]) -> Iterator[Outcome]:
        """Jobs are done in this process until it is clear that the other cores are worth starting."""
        started = time.perf_counter()
        for done, each in enumerate(arguments):
            elapsed, left = time.perf_counter() - started, len(arguments) - done
            if left > 1 and elapsed > WORTH_SHARING_S / 4 and elapsed * left > 2 * WORTH_SHARING_S * max(done, 1):
                import joblib

                calls = (joblib.delayed(job)(*rest) for rest in arguments[done:])
                yield from joblib.Parallel(-1, return_as="generator")(calls)
                return
            yield job(*each)


class ExternalBackend(LocalBackend):
    """The user starts them, and they follow the run's experiments by themselves."""

    def worker_pool(self, agents: int) -> WorkerPool:
        return self

    def assign(self, worker: object) -> None: ...

    def check(self) -> None: ...

    def close(self) -> None: ...


def site_for(spec: Spec) -> AbstractContextManager[Backend]:
    if spec.server and spec.ray:
        raise InputError("--ray starts agents for a server of the run's own; leave out --server")
    if spec.server:
        return nullcontext(ExternalBackend())
    if spec.ray is None:
        return nullcontext(LocalBackend())
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs Ray: pip install 'brigand[ray]'")
    from brigand.lab.ray_backend import cluster

    return cluster(spec.ray, spec)

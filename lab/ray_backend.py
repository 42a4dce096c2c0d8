"""The lab's work on a Ray cluster: agents are actors, and simulated runs are tasks."""

import logging
import math
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from brigand.agent.rounds import copying, forwarded_logs
from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError, UnavailableError
from brigand.common.plugins import one_line
from brigand.common.rpc.status import unreachable
from brigand.common.rpc.tls import CONNECT_TIMEOUT_S, connect
from brigand.common.rpc.urls import resolve, split_address
from brigand.common.spec.options import Spec
from brigand.lab.worker_pool import LAST_WORDS_S

Outcome = TypeVar("Outcome")

CLIENT_SCHEME = "ray://"
# The head starts a process for each Ray Client, and now and then that process fails to start.
CLIENT_TRIES = 3
# A task costs about as much as a short run does, so runs beyond this many share tasks.
MOST_TASKS = 1_000
# An agent's log is fetched about once a second, and keeps this many entries meanwhile.
MOST_LOG_ENTRIES = 100_000


@contextmanager
def cluster(address: str, spec: Spec) -> Iterator["RayBackend"]:
    """A caller that has connected to Ray itself keeps its connection, and the runtime environment that it chose."""
    host = "" if address == "auto" else _address_facing(address)
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(address, ship_folder=bool(spec.reward_fn or spec.rule or ":" in (spec.algorithm or "")))
        # Only a Ray Client is off the cluster. Any other driver is on a node, whose address the other nodes know.
        if not address.startswith(CLIENT_SCHEME):
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        yield RayBackend(f"[{host}]" if ":" in host else host)


def _address_facing(address: str) -> str:
    """This machine's end of a connection to the cluster. Ray itself would try an absent one for many minutes."""
    head = split_address(address.removeprefix(CLIENT_SCHEME))
    try:
        with socket.create_connection(head, CONNECT_TIMEOUT_S) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise unreachable(address, error, "the Ray cluster") from None


def _connect(address: str, *, ship_folder: bool) -> None:
    # Ray makes its copy the workers' own working directory, where the user's modules and files are then found.
    environment = {"working_dir": str(Path.cwd())} if ship_folder else {}
    for tries_left in reversed(range(CLIENT_TRIES)):
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
            return
        except (RayError, OSError, RuntimeError, ValueError) as error:
            if not (tries_left and isinstance(error, ConnectionAbortedError)):
                raise UnavailableError(f"cannot use the Ray cluster at {address}: {one_line(error)}") from error
            ray.shutdown()


class RayBackend:
    def __init__(self, host: str) -> None:
        self.host = host

    def worker_pool(self, agents: int) -> "RayWorkerPool":
        return RayWorkerPool(agents)

    def map(self, job: Callable[..., Outcome], arguments: Sequence[tuple[Any, ...]]) -> Iterator[Outcome]:
        size, task = math.ceil(len(arguments) / MOST_TASKS) or 1, ray.remote(_do_each)
        batches = [task.remote(job, arguments[first : first + size]) for first in range(0, len(arguments), size)]
        try:
            while batches:
                yield from ray.get(batches[0])
                del batches[0]
        except RayError as error:
            raise _cause(error) from None
        finally:
            for batch in batches:
                ray.cancel(batch)


def _do_each(job: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    return [job(*each) for each in arguments]


class AgentActor:
    """`run` has one of its two threads, and `logged` the other."""

    def __init__(self) -> None:
        # Ray passes an actor's standard output on to the caller's, which may be JSON.
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._entries: deque[forwarded_logs.Entry] = deque(maxlen=MOST_LOG_ENTRIES)

    def run(self, packed: bytes, place: int, levels: dict[str, int]) -> None:
        worker = copying.unpack(packed, place)
        # A worker waits out any outage, but a node that cannot reach the launcher now never will.
        connect(resolve(worker.server)).close()
        worker.function()
        forwarded_logs.forward(self._entries.append, levels)
        worker.run()

    def logged(self) -> list[forwarded_logs.Entry]:
        return [self._entries.popleft() for _ in range(len(self._entries))]


class RayWorkerPool:
    def __init__(self, agents: int) -> None:
        # They reserve no cores: a round needs every agent, so one that queued for a core would hold up the rest.
        # Ray places an actor that asks for nothing at all at random, whatever node it is meant for.
        actor: Any = ray.remote(num_cpus=0, memory=2**20)(AgentActor)
        self._actors = [
            actor.options(scheduling_strategy=place, max_concurrency=2).remote() for place in islice(_places(), agents)
        ]
        self._running: list[Any] = []
        self._logs: dict[Any, Any] = {}
        self._errors: list[BrigandError] = []
        self._may_log = False

    def assign(self, worker: Worker) -> None:
        try:
            packed, levels = copying.pack(worker), forwarded_logs.levels()
        except Exception as error:
            raise InputError(
                f"cannot copy the reward function to Ray ({one_line(error)}); give it as module:function"
            ) from None
        self._running = [actor.run.remote(packed, place, levels) for place, actor in enumerate(self._actors)]
        self._errors, self._may_log = [], worker.reward_fn is not None

    def _deliver_logs(self, patience_s: float) -> None:
        asked = set(self._logs.values())
        self._logs |= {actor.logged.remote(): actor for actor in self._actors if self._may_log and actor not in asked}
        for call in ray.wait(list(self._logs), num_returns=len(self._logs) or 1, timeout=patience_s)[0]:
            del self._logs[call]
            with suppress(RayError):
                for entry in ray.get(call):
                    forwarded_logs.deliver(entry)

    def check(self) -> None:
        self._deliver_logs(0)
        ended, self._running = ray.wait(self._running, num_returns=len(self._running) or 1, timeout=0)
        for call in ended:
            try:
                ray.get(call)
            except RayError as error:
                self._errors.append(_cause(error))
        for failure in self._errors:
            if isinstance(failure, InputError | UnavailableError) or len(self._errors) == len(self._actors):
                raise failure

    def close(self) -> None:
        # The first answers may be to questions that were asked some time ago.
        for _ in range(2):
            self._deliver_logs(LAST_WORDS_S)
        for actor in self._actors:
            ray.kill(actor)


def _places() -> Iterator[NodeAffinitySchedulingStrategy]:
    """The nodes in turn, since Ray may pile actors that reserve nothing on one. A head with no cores is spared."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    working = [node for node in nodes if node["Resources"].get("CPU")] or nodes
    return cycle(NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in working)


def _cause(error: RayError) -> BrigandError:
    cause = getattr(error, "cause", None) or error
    return cause if isinstance(cause, BrigandError) else ExperimentError(f"the work failed on Ray: {one_line(cause)}")

"""Counts of a server's calls, in plain numbers: loading prometheus_client for them adds 4% to a server's start-up."""

import inspect
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc

from brigand.common.rpc.channels import status_of
from brigand.common.rpc.methods import Method

Handlers = Mapping[Method[Any, Any], Callable[[Any], Any]]

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0, 60.0, float("inf"))


@dataclass
class MethodStats:
    """Those of one method."""

    failures: Counter[grpc.StatusCode] = field(default_factory=Counter)
    # How many took up to each of BOUNDS_S, but longer than the bound before it.
    durations: list[int] = field(default_factory=lambda: [0] * len(BOUNDS_S))
    seconds: float = 0.0

    def counting(self, answer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        async def counted(request: Any) -> Any:
            started = time.perf_counter()
            try:
                return await answer(request)
            except BaseException as error:
                self.failures[status_of(error)] += 1
                raise
            finally:
                took = time.perf_counter() - started
                self.seconds += took
                self.durations[bisect_left(BOUNDS_S, took)] += 1

        return counted


def metered(handlers: Handlers) -> tuple[Handlers, dict[str, MethodStats]]:
    """The handlers, now counted, and their counts by method. Streams last as long as an agent, and are left out."""
    calls = {method: MethodStats() for method, answer in handlers.items() if not inspect.isasyncgenfunction(answer)}
    counted = {method: tally.counting(handlers[method]) for method, tally in calls.items()}
    return {**handlers, **counted}, {method.name: tally for method, tally in calls.items()}

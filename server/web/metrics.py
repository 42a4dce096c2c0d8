"""Prometheus metrics, worked out when they are asked for. No label holds a user's text, so their sets are bounded."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from brigand.server.storage.committer import GroupCommitter
from brigand.server.summary import VERSION
from brigand.server.web.call_metrics import BOUNDS_S, Calls

STATES = ("waiting", "running", "stopping", "finished", "stopped", "failed")


class Metrics(Collector):
    """To be read on the event loop, which owns what it looks at."""

    def __init__(self, committer: GroupCommitter, calls: Mapping[str, Calls]) -> None:
        self._committer, self._calls = committer, calls
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        experiments = self._committer.experiments
        states = dict.fromkeys(STATES, 0) | Counter(coordinator.state for coordinator in experiments)
        yield _gauges("brigand_build_info", "The server's version.", "version", {VERSION: 1})
        yield GaugeMetricFamily("brigand_store_up", "0 while commits fail.", int(not self._committer.failure))
        yield GaugeMetricFamily("brigand_experiments", "Experiments stored.", len(experiments))
        yield _gauges("brigand_loaded_experiments", "Experiments in use, and so in memory.", "state", states)
        yield _gauges("brigand_agents", "Agents of the unfinished experiments in use.", "health", self._agents())
        yield from self._call_metrics()

    def _agents(self) -> dict[str, int]:
        alive = Counter(up for each in self._committer.experiments for up in each.agents_alive(time.time()))
        return {"alive": alive[True], "silent": alive[False]}

    def _call_metrics(self) -> Iterator[Metric]:
        counts = CounterMetricFamily("brigand_calls_total", "Calls, by gRPC status.", labels=["method", "code"])
        durations = HistogramMetricFamily(
            "brigand_call_duration_seconds", "Time to answer, with any wait for other agents.", labels=["method"]
        )
        for method, calls in self._calls.items():
            counts.add_metric([method, "OK"], sum(calls.durations) - calls.failures.total())
            for status, count in calls.failures.items():
                counts.add_metric([method, status.name], count)
            buckets = zip(map(floatToGoString, BOUNDS_S), accumulate(calls.durations), strict=True)
            durations.add_metric([method], list(buckets), calls.seconds)
        yield counts
        yield durations


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family

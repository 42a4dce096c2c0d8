"""Prometheus metrics, worked out when they are asked for. The number of series is bounded."""

import heapq
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from brigand.common.results_builder import VERSION
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.storage.committer import GroupCommitter
from brigand.server.web.call_metrics import BOUNDS_S, MethodStats

STATES = ("waiting", "running", "stopping", "finished", "stopped", "failed")
# Live traffic has series for this many of the busiest experiments in use, and this many of the busiest arms of each.
MOST_EXPERIMENTS, MOST_ARMS = 100, 20


class Metrics(Collector):
    """To be read on the event loop, which owns what it looks at."""

    def __init__(self, committer: GroupCommitter, calls: Mapping[str, MethodStats]) -> None:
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
        yield from self._live_metrics()

    def _agents(self) -> dict[str, int]:
        alive = Counter(up for each in self._committer.experiments for up in each.agents_alive(time.time()))
        return {"alive": alive[True], "silent": alive[False]}

    def _live_metrics(self) -> Iterator[Metric]:
        labels = ["experiment", "arm"]
        shares = GaugeMetricFamily("brigand_arm_share", "An arm's share of live traffic now.", labels=labels)
        means = GaugeMetricFamily("brigand_arm_mean_reward", "An arm's mean reward now.", labels=labels)
        changes = GaugeMetricFamily(
            "brigand_last_change_timestamp_seconds", "When an arm last changed; 0 if none has.", labels=labels[:1]
        )
        live = [each for each in self._committer.experiments if isinstance(each, LiveCoordinator)]
        for coordinator in heapq.nlargest(MOST_EXPERIMENTS, live, key=lambda each: each.pulls):
            name, (arms, changed) = coordinator.definition.name, coordinator.live_model.gauges(MOST_ARMS)
            changes.add_metric([name], changed)
            for arm, share, mean in arms:
                shares.add_metric([name, arm], share)
                means.add_metric([name, arm], mean)
        yield from (shares, means, changes)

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

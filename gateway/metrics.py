"""Prometheus metrics. No label holds a caller's text, so their sets are bounded."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from brigand.gateway.agents import AgentPool

BOUNDS_S = (0.0001, 0.001, 0.01, 0.1, 1, 10)


class Metrics(Collector):
    def __init__(self, pool: AgentPool) -> None:
        self._pool, self._registry = pool, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        durations = Histogram(
            "brigand_gateway_request_duration_seconds",
            "Time to answer, by call and HTTP status.",
            ["call", "code"],
            registry=self._registry,
            buckets=BOUNDS_S,
        )
        self.durations = cache(durations.labels)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statuses = self._pool.statuses.values()
        build = GaugeMetricFamily("brigand_build_info", "The gateway's version.", labels=["version"])
        build.add_metric([version("brigand")], 1)
        yield build
        connected = Counter(status.connected for status in statuses)
        experiments = GaugeMetricFamily("brigand_gateway_experiments", "Experiments served.", labels=["server"])
        experiments.add_metric(["connected"], connected[True])
        experiments.add_metric(["away"], connected[False])
        yield experiments
        unsent, dropped = sum(status.unsent for status in statuses), sum(status.log_dropped for status in statuses)
        yield GaugeMetricFamily("brigand_gateway_unsent_rewards", "Rewards not yet on the server's disk.", unsent)
        yield GaugeMetricFamily("brigand_gateway_log_dropped", "Records that the decision log dropped.", dropped)

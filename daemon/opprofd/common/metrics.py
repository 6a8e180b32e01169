"""From samples to the Prometheus client library's metrics."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.registry import Collector

from opprofd.protos.v1.verdict_pb2 import Finding, Outcome, Verdict

Labels = tuple[tuple[str, str], ...]

MAX_LABEL_CHARS = 200
OUTCOMES = {number: name.removeprefix("OUTCOME_").lower() for name, number in Outcome.items() if number}


class MetricSample(NamedTuple):
    name: str
    """Without the prefix. One that ends in _total is a counter, and any other a gauge."""
    labels: Labels
    value: float

    def within(self, labels: Labels) -> "MetricSample":
        return self._replace(labels=labels + self.labels)


class SampleCollector(Collector):
    def __init__(self, meanings: Mapping[str, str], samples: Callable[[], Iterable[MetricSample]]) -> None:
        self._meanings = meanings
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        for name, labels, value in self._samples():
            if name not in metrics:
                kind = "counter" if name.endswith("_total") else "gauge"
                metrics[name] = Metric(f"opprofd_{name.removesuffix('_total')}", self._meanings[name], kind)
            metrics[name].add_sample(f"opprofd_{name}", dict(labels), float(value))
        return metrics.values()


def labels_of(**labels: str | int | None) -> Labels:
    """Without those that are unknown."""
    known = ((name, value) for name, value in labels.items() if value not in (None, ""))
    return tuple((name, str(value)[:MAX_LABEL_CHARS]) for name, value in known)


def largest_of_each_kind(verdict: Verdict) -> Iterable[Finding]:
    return {finding.kind: finding for finding in reversed(verdict.findings)}.values()

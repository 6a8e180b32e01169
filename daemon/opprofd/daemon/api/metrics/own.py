"""The daemon's own figures, which belong to no job."""

from collections.abc import Iterator

from opprofd.common.metrics import MetricSample, labels_of
from opprofd.daemon.access.security import Security
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.node.node import Node
from opprofd.daemon.node.rules import RuleWatcher


def own_samples(security: Security, node: Node, hub: Hub, rules: RuleWatcher) -> Iterator[MetricSample]:
    for name, value in {
        "attachments": len(node.entries()),
        "subscribers": hub.subscribers,
        "cpu_budget_ratio": node.budget.cores,
        "stream_dropped_windows_total": hub.dropped_windows,
        "history_lost_windows_total": node.storage.lost_windows,
        "history_healthy": node.storage.problem is None,
        "reload_healthy": not security.reload_failed,
    }.items():
        yield MetricSample(name, (), value)
    for certificate, unix_s in security.certificate_ends().items():
        yield MetricSample("certificate_expiry_timestamp_seconds", labels_of(certificate=certificate), unix_s)
    for rule, matches, obstacle in rules.statuses:
        yield MetricSample("rule_matches", labels_of(rule=rule), matches)
        reason = obstacle.cause if obstacle else None
        yield MetricSample("rule_can_match", labels_of(rule=rule, reason=reason), obstacle is None)

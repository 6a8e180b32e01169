"""The user's lines behind traced calls."""

from collections import defaultdict
from collections.abc import Callable

from opprofd.analysis.findings.evidence.process_stats import ProcessStats, Shares
from opprofd.protos.v1.traced_pb2 import Call


def traced_sites(one: ProcessStats, weight: Callable[[Call], float]) -> Shares:
    """Each site's share of the calls' total weight."""
    sites = one.cache.sites(one.traced)
    weights: Shares = defaultdict(float)
    for call in one.traced.traced.calls:
        if sites[call.stack].path and (amount := weight(call)) > 0:
            weights[sites[call.stack]] += amount
    total = sum(weights.values())
    return {site: amount / total for site, amount in weights.items()}

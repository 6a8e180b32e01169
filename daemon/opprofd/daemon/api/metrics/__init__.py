"""/metrics for Prometheus, which docs/reference/metrics.md describes."""

from opprofd.daemon.api.metrics.endpoint import serve_metrics

__all__ = ["serve_metrics"]

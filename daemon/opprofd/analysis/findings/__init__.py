"""Why a job is slow or stuck. Each kind of finding is a pure function in a file of its own."""

from opprofd.analysis.findings.verdict import diagnose

__all__ = ["diagnose"]

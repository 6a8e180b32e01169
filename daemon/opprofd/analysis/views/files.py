"""Writing a report's files so that no two look alike."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from opprofd.analysis.classify.namesakes import telling_apart
from opprofd.analysis.report import Report

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _files(report: Report) -> set[str]:
    frames = {row.frame for row in report.breakdown} | {row.frame for row in report.gpu_breakdown}
    frames.update(row.frame for row in report.lines)
    frames.update(row.frame for row in report.kept_tensors)
    frames.update(row.frame for owner in report.gpu_memory for row in owner.alive)
    frames.update(*(row.frames for row in report.calls), *(row.frames for row in report.stacks))
    return {frame.file for frame in frames if frame}


def tells_files_apart(
    view: Callable[Concatenate[Report, _Arguments], _Result],
) -> Callable[Concatenate[Report, _Arguments], _Result]:
    """For the views that are called from outside this package."""

    @wraps(view)
    def told_apart(report: Report, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with telling_apart(_files(report)):
            return view(report, *args, **kwargs)

    return told_apart

"""Files of one name in different folders, such as data/utils.py and model/utils.py."""

import os
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager

from opprofd.analysis.classify.user_code import is_user_file
from opprofd.analysis.window.wording import labelling_files
from opprofd.common.grouping import group_by
from opprofd.protos.v1.window_pb2 import Window


def files_of(windows: Iterable[Window]) -> set[str]:
    tables = (window.stack_table for window in windows)
    return {table.strings[file] for table in tables for file in {frame.file for frame in table.frames}}


def telling_apart(*groups: Collection[str]) -> AbstractContextManager[None]:
    """Inside it, a file is written with as many folders as tell it from the others of its group.

    A group may be another checkout of the same code, in which fewer files happened to be sampled.
    """
    labels: dict[str, str] = {}
    alone = []
    for group in groups:
        for files in group_by(group, lambda file: _end(file, 1)).values():
            own = list(filter(is_user_file, files))
            labels |= _labels(files) | _labels(own)  # a library gives way to the user's own file
            alone += own if len(own) == 1 else []
    known = group_by(filter(is_user_file, labels), lambda file: _end(file, 1))
    for file in alone:
        fitting = (labels[other] for other in known[_end(file, 1)] if file.endswith(f"/{labels[other]}"))
        labels[file] = max(fitting, key=len, default=labels[file])
    return labelling_files(labels)


def _end(file: str, parts: int) -> str:
    return "/".join(file.rsplit("/", parts)[-parts:])


def _labels(files: list[str]) -> dict[str, str]:
    """Never with the folders that all have in common, which differ from one checkout to the next."""
    common = os.path.commonprefix(files).rfind("/") + 1  # noqa: RUF071 (some paths are relative)
    parts = 1
    while len({_end(file[common:], parts) for file in files}) < len(files):
        parts += 1
    return {file: _end(file[common:], parts) for file in files}

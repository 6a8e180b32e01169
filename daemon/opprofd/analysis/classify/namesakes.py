"""Files of one name in different folders, such as data/utils.py and model/utils.py."""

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

    It has as many in every group, so that two checkouts agree. A library gives way to the user's own file.
    """
    parts: dict[tuple[str, bool], int] = {}
    for group in groups:
        for name, files in group_by(group, lambda file: _end(file, 1)).items():
            if len(files) > 1:
                for own, rivals in (True, list(filter(is_user_file, files))), (False, files):
                    parts[name, own] = max(parts.get((name, own), 1), _parts_needed(rivals))
    counts = {file: parts.get((_end(file, 1), is_user_file(file)), 1) for group in groups for file in group}
    return labelling_files({file: _end(file, count) for file, count in counts.items() if count > 1})


def _end(file: str, parts: int) -> str:
    return "/".join(file.rsplit("/", parts)[-parts:])


def _parts_needed(files: list[str]) -> int:
    parts = 1
    while len({_end(file, parts) for file in files}) < len(files):
        parts += 1
    return parts

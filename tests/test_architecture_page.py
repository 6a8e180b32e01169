"""The architecture page is a newcomer's map, so what it names must exist, and it must name every layer."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / part / "opprofd" for part in ("daemon", "client", "protos")]
PAGE = " ".join((ROOT / "docs/internals/architecture.md").read_text().split())
PATH = r"`(\w+/[\w./]*)`"


def locate(path):
    folders = [ROOT] if path.startswith("tests/") else PACKAGES
    return next((folder / path for folder in folders if (folder / path).exists()), None)


def test_every_path_exists():
    paths = re.findall(PATH, PAGE)
    assert paths
    assert [path for path in paths if not locate(path)] == []


def test_every_name_is_in_the_file_that_the_page_gives():
    places = re.findall(rf"`(\w+)` in {PATH}", PAGE)
    assert places
    for name, path in places:
        assert re.search(rf"\b{name}\b", locate(path).read_text()), f"{name} is not in {path}"


def test_every_package_and_layer_is_named():
    patterns = ("*/__init__.py", "analysis/*/__init__.py", "daemon/*/__init__.py", "cli/*/__init__.py")
    folders = {
        f"{file.parent.relative_to(package)}/"
        for package in PACKAGES
        for pattern in patterns
        for file in package.glob(pattern)
    }
    assert folders
    assert folders - set(re.findall(PATH, PAGE)) == set()

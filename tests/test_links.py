"""Links between the pages, and from source and deployment files to the pages, lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / ".github").rglob("*.md")]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def resolves(target, default):
    path, _, anchor = target.partition("#")
    file = default.parent / path if path else default
    return file.exists() and (not anchor or anchor in anchors(file))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def test_every_link_in_the_pages_resolves():
    found = [(page, target) for page in PAGES for target in links(page)]
    broken = [f"{page.relative_to(ROOT)}: {target}" for page, target in found if not resolves(target, page)]
    assert found and not broken, "\n".join(broken)


def test_every_page_that_a_file_names_exists():
    files = [*PAGES, ROOT / "pyproject.toml", *(ROOT / ".ci").glob("*")]
    files += [file for folder in ("client", "daemon", "protos") for file in (ROOT / folder).rglob("*")]
    files += (ROOT / "tests").rglob("*.py")
    found = [
        (file, target)
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for target in re.findall(r"(?<![\w/.-])docs/[\w/.#-]*\w", file.read_bytes().decode(errors="replace"))
    ]
    top = ROOT / "README.md"
    broken = [f"{file.relative_to(ROOT)}: {target}" for file, target in found if not resolves(target, top)]
    assert found and not broken, "\n".join(broken)


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## Paddle's `keys`\n```sh\n# comment\n```\n"
        "[a](#paddles-keys) [`b`](page.md) [c](#comment) [d](gone.md) [e](page.md#gone) [f](https://example.org)"
    )
    assert [target for target in links(page) if not resolves(target, page)] == [
        "#comment",
        "gone.md",
        "page.md#gone",
    ]

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_no_root_hides_the_others():
    assert not list(ROOT.glob("*/opprofd/__init__.py"))


def test_help_imports_nothing_slow():
    script = """
import sys
from opprofd.__main__ import main
sys.argv = ["opprofd", "--help"]
try:
    main()
except SystemExit:
    print(*sys.modules)
"""
    loaded = set(run(sys.executable, "-c", script).splitlines()[-1].split())
    assert "typer" in loaded and not loaded & {"grpc", "numpy", "google.protobuf", "rich.console", "psutil"}


@pytest.fixture(scope="module")
def bare_venv(tmp_path_factory):
    """It has no framework, and nothing of the checkout on its path."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_once_installed_outside_the_checkout(bare_venv, tmp_path, origin):
    copy = tmp_path / "source"
    for name in ("client", "daemon", "protos"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
            run("git", *arguments, cwd=copy)
        requirement = f"git+file://{copy}"
    run(bare_venv / "pip", "uninstall", "-y", "opprofd")
    run(bare_venv / "pip", "install", requirement)
    shutil.rmtree(copy)

    report = json.loads(run(bare_venv / "opprofd", "demo", "-d", "3", "--json", cwd=tmp_path))
    assert report["processes"][0]["framework"] == "numpy"
    assert any("matmul" in row["name"] for row in report["operators"][:3])
    assert report["lines"][0]["frame"]["file"].endswith("train.py")

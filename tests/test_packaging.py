"""The built wheel, really installed: alone, beside a job's older packages, and with every dependency at its floor."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.exported_page import data_of
from tests.support.jobs import JOBS, PATIENCE_S, wait_until
from tests.support.needs import need_python

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parent.parent
SOURCE_ROOTS = ("client", "daemon", "protos")
# A job's environment of early 2024. Each is older than what the newest version of something else demands.
TRAINING_PACKAGES = [
    *("protobuf==4.25.3", "grpcio==1.62.2", "numpy==1.26.4", "pydantic==1.10.14", "click==8.0.4"),
    *("rich==13.0.0", "pygments==2.12.0", "typing-extensions==4.5.0", "psutil==5.9.8", "pynvml==11.4.1"),
]
# Where ours is missing, pip takes its newest version and upgrades these to suit it. Each is a risk to a job.
INDIRECT_DEPENDENCIES = {"cffi", "pycparser", "typing-extensions", "markdown-it-py", "mdurl", "pygments"}


def run(*command, code=0, **options):
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert result.returncode == code and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment with nothing of the checkout on its path, and no framework."""

    def __init__(self, folder, python=sys.executable):
        run(python, "-m", "venv", "--without-pip", folder)
        self.python, self.script = folder / "bin" / "python", folder / "bin" / "opprofd"

    def pip(self, *args):
        return run(sys.executable, "-m", "pip", "--python", self.python, *args)

    def install(self, *args):
        self.pip("install", "--no-compile", *args)

    def versions(self):
        rows = json.loads(self.pip("list", "--format", "json"))
        return {canonicalize_name(row["name"]): Version(row["version"]) for row in rows}

    def opprofd(self, *args, **options):
        return run(self.script, *args, timeout=PATIENCE_S, **options)

    def report(self, command, *args, **options):
        return json.loads(self.opprofd(command, "--json", *args, **options))


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def copy_of_the_source(folder):
    for name in SOURCE_ROOTS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with tempfile.TemporaryDirectory() as copy:
        source = copy_of_the_source(Path(copy))
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def floors(wheel):
    """The wheel's requirements are those of pyproject.toml."""
    (path,) = (name for name in zipfile.ZipFile(wheel).namelist() if name.endswith("/METADATA"))
    lines = re.findall(r"^Requires-Dist: ([^;\n]+)$", zipfile.Path(wheel, path).read_text(), re.MULTILINE)
    found = {}
    for requirement in map(Requirement, lines):
        (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        found[canonicalize_name(requirement.name)] = Version(floor)
    return found


@pytest.fixture(scope="module")
def newest(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("newest"))
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module")
def oldest(wheel, floors, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("oldest"), need_python("3.10"))
    environment.install(wheel, *(f"{name}=={floor}" for name, floor in floors.items()))
    assert "protobuf" in floors and floors.items() <= environment.versions().items()
    return environment


@pytest.fixture(scope="module", params=["newest", pytest.param("oldest", marks=pytest.mark.matrix)])
def installed(request):
    return request.getfixturevalue(request.param)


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
    assert "click" in loaded and not loaded & {"grpc", "numpy", "google.protobuf", "rich.console", "psutil"}


def test_the_wheel_has_every_file_of_the_packages(wheel):
    files = {
        path.relative_to(ROOT / root).as_posix()
        for root in SOURCE_ROOTS
        for path in (ROOT / root / "opprofd").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert files == {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("opprofd/")}


def test_a_git_url_installs_the_same_files(wheel, tmp_path):
    source = copy_of_the_source(tmp_path / "source")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
        run("git", *arguments, cwd=source)
    environment = Environment(tmp_path / "venv")
    environment.install("--no-deps", f"git+file://{source}")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert environment.script.exists()
    assert all((packages / name).exists() for name in zipfile.ZipFile(wheel).namelist())


def test_the_newest_dependencies_bring_nothing_else_along(newest, floors):
    assert newest.versions().keys() - floors.keys() - {"opprofd"} <= INDIRECT_DEPENDENCIES


@pytest.mark.matrix
def test_installing_beside_a_job_moves_none_of_its_packages(wheel, tmp_path, start_job, simulated_gpu):
    environment = Environment(tmp_path / "venv", need_python("3.11"))
    environment.install(*TRAINING_PACKAGES)
    before = environment.versions()
    environment.install(wheel)
    after = environment.versions()
    assert {name: after.get(name) for name in before} == before
    assert (before["protobuf"], before["grpcio"]) == (Version("4.25.3"), Version("1.62.2"))
    environment.pip("check")

    job = start_job("numpy_loop.py", python=environment.python)
    report = environment.report("attach", job.pid, "-d", "3", env=simulated_gpu(job.pid))
    job.finish()
    assert any("matmul" in row["name"] for row in report["operators"][:3]) and report["lines"]
    # The old pynvml hides the module of that name that we depend on, and must stay the one that the job gets.
    assert report["gpus"][0]["memory_used_bytes"] == 61 * 2**30 and report["gpus"][0]["gpm"]
    assert run(environment.python, "-c", "import pynvml; print(pynvml.__version__)") == "11.4.1\n"


def test_every_module_and_each_name_in_the_manual_can_be_imported(installed, wheel):
    """The demo's jobs and the start-up hook are left out, since importing them runs them."""
    files = [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")]
    files = [name for name in files if not name.endswith(("_job.py", "sitecustomize.py"))]
    modules = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files]
    manual = "\n".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
    packages = "|".join({module.split(".")[1] for module in modules} - {"protos"})
    named = re.findall(rf"\bopprofd\.(?:{packages})\b(?:\.\w+)*", manual)
    for module, names in re.findall(r"^from (opprofd\S+) import (\w.*)", manual, re.MULTILINE):
        named += [f"{module}.{name}" for name in names.split(", ")]
    assert "opprofd.analysis.loading.load" in named
    run(
        installed.python,
        "-c",
        "import pkgutil, sys; [*map(pkgutil.resolve_name, sys.argv[1:])]",
        *modules,
        *named,
    )


def test_the_demo_runs_on_a_terminal(installed):
    on_a_terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    command = [installed.script, "demo", "-d", "3"]
    screen = run(sys.executable, "-c", on_a_terminal, *command, env=os.environ | {"TERM": "xterm"})
    assert "\x1b[?25l" in screen and "matmul" in screen  # a live view hides the cursor
    report = installed.report("report")
    assert report["processes"][0]["framework"] == "numpy"
    assert any("matmul" in row["name"] for row in report["operators"][:3])
    assert report["lines"][0]["frame"]["file"].endswith("train.py")


def test_a_job_is_traced_by_config_and_then_reported_and_exported(installed, start_job, simulated_gpu):
    """It takes the ptrace helper, the injector, the agent, the trace parser and the page's assets."""
    job = start_job("torch_mlp.py")
    config = {"scheduler": [1, 3], "force_ptrace": True, "output": "run.opprof"}
    Path("config.json").write_text(json.dumps(config))
    command = [installed.script, "attach", str(job.pid), "--config", "config.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=simulated_gpu(job.pid)) as attach:
        try:
            wait_until(lambda: list(Path().glob("profiler_log/*")) or attach.poll() is not None, "a trace")
        finally:
            attach.terminate()
        assert "aten::" in attach.communicate()[0] and attach.returncode == 0
    assert installed.report("dump", job.pid)["groups"]
    job.finish()

    report = installed.report("report", "run.opprof")
    methods = {row["name"]: row["method"] for row in report["sources"]}
    assert (methods["python"], methods["native"], methods["trace"]) == ("py-spy", "ptrace", "ptrace")
    assert any(row["name"].startswith("aten::") and row["sampled"] for row in report["operators"])
    assert report["steps"]["traced"] == 2
    (gpu,) = report["gpus"]
    assert (gpu["pids"], gpu["device_level_only"], gpu["memory_used_bytes"]) == ([job.pid], False, 61 * 2**30)
    assert "[256,512]" in installed.opprofd("report", "run.opprof", "--view", "overview,shapes,gpu,stacks")
    assert "aten::mm" in installed.opprofd("report", "profiler_log")
    assert not installed.report("diff", "run.opprof", "run.opprof", "--fail-above", "1%")["failed"]
    for suffix in ("html", "json", "pprof", "speedscope.json", "csv"):
        installed.opprofd("export", "run.opprof", "-o", f"out.{suffix}")
    page = Path("out.html").read_text()
    assets = [
        path for root in SOURCE_ROOTS for path in (ROOT / root).rglob("*") if path.suffix in (".js", ".css")
    ]
    assert "aten::mm" in data_of(page)
    command = [installed.script, "report", "run.opprof", "--web"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as served:
        try:
            link = next(line for line in served.stderr if "the page is at" in line).split()[-1]
            page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link).read().decode()
        finally:
            served.terminate()
    assert assets and all(max(asset.read_text().splitlines(), key=len) in page for asset in assets)


def test_the_start_up_hook_loads_the_agent(newest):
    """The job is the wheel's Python, lent the tests' PyTorch but not their editable opprofd."""
    paths = os.pathsep.join([sysconfig.get_path("purelib"), str(JOBS)])
    script = f"""
import glob, os, sys
sys.path += {paths!r}.split(os.pathsep)
import harness, torch
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while harness.running() and not glob.glob("profiler_log/*"):
    model(torch.zeros(8, 64)).sum().backward()
    optimizer.step()
"""
    Path("config.json").write_text('{"scheduler": [1, 3]}')
    report = newest.report("run", "--config", "config.json", "--", newest.python, "-c", script)
    (source,) = (row for row in report["sources"] if row["name"] == "trace")
    assert source["method"] == "import" and report["steps"]["traced"] == 2


def test_a_daemon_serves_tls_rules_and_metrics(installed, start_job, tmp_path):
    job = start_job("numpy_loop.py", tmp_path)
    Path("rules.json").write_text(
        json.dumps({"rules": [{"name": "ours", "command": re.escape(str(tmp_path))}]})
    )
    installed.opprofd("credentials", "keys")
    command = [
        installed.script,
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--metrics",
        "127.0.0.1:0",
        "--rules=rules.json",
    ]
    command += ["--tls-cert=keys/server.crt", "--tls-key=keys/server.key", "--tls-ca=keys/ca.crt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            metrics, address = (daemon.stdout.readline().split()[-1] for _ in range(2))
            ca, key, certificate = files = [f"keys/{name}" for name in ("ca.crt", "read.key", "read.crt")]
            tls = ssl.create_default_context(cafile=ca)
            tls.load_cert_chain(certificate, key)
            handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
            scrape = urllib.request.build_opener(*handlers).open
            wait_until(
                lambda: b"matmul" in scrape(f"https://{metrics}/metrics").read(), "an operator's series"
            )

            reach = ["--address", address, "--tls-ca", ca, "--tls-key", key, "--tls-cert", certificate]
            assert installed.report("top", "-d", "0.2", *reach)["nodes"][0]["address"] == address
            installed.opprofd("detach", "--all", *reach, code=1)
            credentials = grpc.ssl_channel_credentials(*(Path(name).read_bytes() for name in files))
            with grpc.secure_channel(address, credentials) as channel:
                assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
                symbol = "opprofd.protos.v1.Window"
                assert ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(symbol).dependency
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    job.finish()

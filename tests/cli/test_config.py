import contextlib
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.cli.config import load_config
from opprofd.common.errors import UsageError
from opprofd.common.settings import SETTINGS, make_settings
from tests.support.agent import agent_threads
from tests.support.cli import opprofd, opprofd_json
from tests.support.jobs import Job
from tests.support.running import Running

FIXTURES = Path(__file__).parent.parent / "fixtures" / "paddle"
CONFIGS = FIXTURES / "configs"
# The files that each writes (None: no end of them), and the steps in each.
EXPORTS = {
    "empty": ("", 0, 0),
    "timer_only": ("", 0, 0),
    "paddle_example": ("", 0, 0),
    "range_chrome": ("traces/range/rank0_time_*.paddle_trace.json", 1, 3),
    "make_scheduler_repeat": ("traces/cycles/host_*pid_*_time_*.paddle_trace.json", 2, 3),
    "protobuf_positional": ("traces/pb/trainer1_time_*.opprof", 1, 3),
    "forever_default_export": ("profiler_log/host_*.paddle_trace.json", None, 2),
}
REFUSALS = {
    "refuse_bad_values": ["targets[1]", "scheduler.make_scheduler.args[0]", "timer_only"],
    "refuse_user_module": ["scheduler.every_tenth", "on_trace_ready.print_ops"],
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_one(content):
        Path("c.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return load_config(Path("c.json"))

    return load_one


@pytest.fixture(scope="module")
def trainer():
    job = Job("torch_mlp.py", env={"JOB_LIFETIME_S": "3600"})
    try:
        yield job
        assert job.finish() == "ready\ndone\n"
    finally:
        job.kill()


def exporter(**spec):
    return {"on_trace_ready": {"export_chrome_tracing": spec}}


def test_every_fixture_is_covered():
    assert {path.stem for path in CONFIGS.iterdir()} == {*EXPORTS, *REFUSALS}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_paddle_config_runs_on_a_real_job(trainer, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    pattern, count, steps = EXPORTS[name]

    def enough():
        if pattern:
            return len(list(tmp_path.glob(pattern))) >= (count or 3)
        counted = [report["steps"] for report in attach.reports() if report["steps"]]
        return attach.reports() if name == "empty" else sum(s["count"] for s in counted if s.get("timer")) > 6

    with Running("attach", trainer.pid, "--jsonl", "--config", CONFIGS / f"{name}.json") as attach:
        attach.wait_until(enough, "the config to take effect")
        attach.finish(signal_number=2)
        sources = {source["name"] for report in attach.reports() for source in report["sources"]}
        traced = [row for report in attach.reports() for row in report["operators"] if row["traced"]]

    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert ("trace" in sources) == (name != "empty") and bool(traced) == bool(pattern)
    assert count is None or len(files) == count
    if pattern:
        assert files == sorted(tmp_path.glob(pattern))
        report = opprofd_json("report", files[0])
        (addmm,) = [row for row in report["operators"] if row["name"] == "aten::addmm"]
        assert addmm["traced"]["calls"] == 2 * steps


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_config_is_refused_before_the_job_is_touched(start_job, tmp_path, name):
    job = start_job("agent_host.py")
    (tmp_path / "my_hooks.py").write_text("open('imported', 'w')")
    result = opprofd("attach", job.pid, "--config", CONFIGS / f"{name}.json", code=2, cwd=tmp_path)
    assert all(place in result.stderr for place in REFUSALS[name])
    assert [path.name for path in tmp_path.iterdir()] == ["my_hooks.py"] and not agent_threads(job.pid)
    job.finish()


def test_schedules_give_the_states_that_paddle_gave(load):
    for case in json.loads((FIXTURES / "schedules.json").read_text())["paddle"]["cases"]:
        spec = case["range"] if case["form"] == "range" else {"make_scheduler": {"kwargs": case["kwargs"]}}
        plan = load({"scheduler": spec}).settings.trace.schedule
        cycle = "C" * plan.closed + "W" * plan.ready + "R" * (plan.record - 1) + "X"
        assert ("C" * plan.skip_first + cycle * (plan.repeat or 24) + "C" * 24)[:24] == case["states"]


def test_our_keys_are_the_flags(load):
    config = load(
        {
            **{"duration": 90, "every": "5m", "for": 0.5, "rate": 20, "rank": [3, 0], "never-pause": True},
            **{
                "trace": True,
                "trace_steps": 4.0,
                "max_overhead": "1%",
                "on_hang": None,
                "output": "o.opprof",
            },
        }
    )
    sampling = {
        "duration": "90s",
        "every": "5m",
        "for_": "500ms",
        "rate": 20,
        "rank": "0,3",
        "never_pause": True,
    }
    assert config.settings == make_settings(**sampling, trace=True, trace_steps=4, max_overhead=0.01)
    assert config.output == Path("o.opprof") and config.on_trace_ready is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(load, encoding):
    text = (CONFIGS / "range_chrome.json").read_text()
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text.encode())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "line 1, column 1"),
        (b'{\n"rate": 5 // fast\n}', "line 2, column 11"),
        (b'{"rate": 5, "rate": 6}', "rate: given twice"),
        (b'{"rate": NaN}', "rate is out of range"),
        (b"[" * 500_000, "c.json: "),
        ([], "expected `object`, got `array`"),
        ({"schedular": [1, 2]}, "schedular: unknown key (did you mean scheduler?)"),
        ({"\x1b[2J": 1}, "\\x1b[2J: unknown key"),
        ({"scheduler": [4, 4]}, "scheduler[1]: expected a whole number from 5"),
        ({"scheduler": [1.5, 4]}, "scheduler[0]"),
        ({"scheduler": [True, 4]}, "scheduler[0]"),
        (
            {"scheduler": {"make_scheduler": {"kwargs": {"record": 1}}}},
            "missing required field `closed`",
        ),
        ({"scheduler": {"make_scheduler": {"module": "this"}}}, "make_scheduler.module"),
        ({"targets": "CPU"}, "targets: expected `array`"),
        (exporter(), "dir_name is missing"),
        (exporter(args=["a"], kwargs={"dir_name": "b"}), "kwargs.dir_name: also given in args"),
        (exporter(args=["a", "../b"]), "args[1]: expected a short name"),
        (exporter(args=["c.json/traces"]), "c.json is not a folder"),
        (exporter(args=["a\0"]), "args[0]: expected text with no control"),
        (exporter(use_direct=True), "use_direct"),
        ({"duration": "soon"}, "duration: 'soon' is not a duration"),
        ({"rate": 0}, "rate is out of range"),
        ({"trace_steps": 3}, "trace_steps: it tunes tracing"),
        ({"trace_steps": 3, "scheduler": [1, 2]}, "trace_steps: it contradicts scheduler"),
        ({"trace": False, "scheduler": [1, 2]}, "trace: it contradicts scheduler"),
        ({"trace_gpu": True, "targets": ["cpu"]}, "trace_gpu: it contradicts targets"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_named_with_its_place(load, content, words):
    with pytest.raises(UsageError) as refusal:
        load(content)
    assert words in str(refusal.value) and "this" not in sys.modules


KEYS = st.sampled_from(
    [*SETTINGS, "output", "targets", "scheduler", "on_trace_ready", "timer_only", "make_scheduler"]
) | st.sampled_from(["export_protobuf", "module", "args", "kwargs", "dir_name", "record"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


def test_any_document_is_read_or_refused(load):
    samples = [path.read_bytes() for path in sorted(CONFIGS.iterdir())]

    @given(
        st.dictionaries(KEYS, VALUES, max_size=2),
        st.sampled_from(samples),
        st.integers(0),
        st.binary(max_size=3),
    )
    def attempt(document, sample, place, damage):
        place %= len(sample)
        for content in (document, sample[:place] + damage + sample[place + 1 :]):
            with contextlib.suppress(UsageError):
                settings = load(content).settings
                assert make_settings(settings) == settings

    attempt()

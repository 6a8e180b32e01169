import pytest

from tests.support.cli import opprofd_json
from tests.support.running import Running

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
ORDINARY = {
    "workers": (("ordinary.py", "workers"), {}, 5),
    "workers anew in each epoch": (("ordinary.py", "epochs"), {}, 5),
    "two ranks": (("gloo_ranks.py", 1, 0), {"python_args": TORCHRUN.split()}, 5),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_every_source_is_whole_from_the_start_of_an_ordinary_job_to_its_end(start_job, tmp_path, name):
    command, options, processes = ORDINARY[name]
    job = start_job(*command, env={"GLOO_SOCKET_IFNAME": "lo"}, ready=0, **options)

    def seen():
        return {row["pid"] for report in attach.reports() for row in report["processes"]}

    with Running("attach", job.pid, "--jsonl", "-o", tmp_path / "run.opprof") as attach:
        job.wait_for("ready")
        before = len(attach.reports())
        attach.wait_until(lambda: len(attach.reports()) >= before + 3 and len(seen()) >= processes, "the job")
        job.finish(silent=False)
        attach.finish()
        assert "aten::" in attach.stderr
        printed = attach.stderr
    sources = opprofd_json("report", tmp_path / "run.opprof")["sources"]
    assert [(row["name"], row["reason"]) for row in sources if row["state"] == "degraded"] == []
    assert "degraded" not in printed and "CPU budget" not in printed

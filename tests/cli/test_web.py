"""`--web`: who may read the page, and what a browser sees as the job goes on and ends."""

import re
import signal
import socket
import ssl
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest

from opprofd.client import Client
from tests.diagnosis import stored
from tests.support.browser import Browser
from tests.support.cli import Served, opprofd
from tests.support.jobs import JOBS, wait_until
from tests.support.made_windows import record
from tests.support.running import Running

PLACE = (
    "((node) => [node.id, node.value, Math.round(node.getBoundingClientRect().top)])(document.activeElement)"
)
PIDS = "app.run?.jobs.flatMap((job) => job.ranks.flatMap((rank) => rank.pids))"
MARKUP = "<img src=x onerror=alert(1)>.py"


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def recording(tmp_path):
    path = tmp_path / "run.opprof"
    record(path, stored.read("slow_worker_on_one_rank"))
    return path


def link_of(running):
    return running.wait_until(lambda: re.search(r"the page is at (\S+)\n", running.stderr), "the link")[1]


def fetch(url, context=None, **request):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        response = urllib.request.build_opener(*handlers).open(urllib.request.Request(url, **request))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


def script(browser, text):
    return browser.driver.execute_script(f"return {text}")


def await_status(browser, words):
    wait_until(lambda: words in browser.texts("#status")[0], f"the status {words!r}")


def await_data(browser):
    wait_until(lambda: script(browser, "app.run?.jobs.length"), "data")


def test_without_the_token_there_is_no_data_and_nothing_can_be_changed(recording):
    with Running("report", recording, "--web") as report:
        link = link_of(report)
        report.wait_until(lambda: "Ctrl-C" in report.stderr, "the data")
        root, token = link.split("/?token=")
        assert urlsplit(link).hostname == "127.0.0.1" and len(token) >= 20
        for path in ("/", "/news", "/data", "/other"):
            refusals = {
                fetch(f"{root}{path}{query}")
                for query in ("", "?token=", f"?token={token[:-1]}", "?token=%ff")
            }
            assert [(status, b"needs a token" in body) for status, body in refusals] == [(401, True)]
        assert fetch(f"{root}/data?token={token}")[1].startswith(b"\x1f\x8b")
        assert fetch(f"{root}/../../etc/passwd?token={token}")[0] == 404
        assert {fetch(link, method=method)[0] for method in ("POST", "PUT", "DELETE")} == {501}
        report.finish(signal_number=signal.SIGINT)
        assert report.stdout == ""


def test_beyond_loopback_it_needs_tls(recording, tmp_path):
    refusal = opprofd("report", recording, "--web-listen", "0.0.0.0:0", code=2).stderr
    assert "in the clear" in refusal and "--serve-cert" in refusal

    opprofd("credentials", tmp_path, "--host", "127.0.0.1")
    tls = ["--serve-cert", tmp_path / "server.crt", "--serve-key", tmp_path / "server.key"]
    with Running("report", recording, "--web", *tls, "--serve-token-file", tmp_path / "read.token") as report:
        link = link_of(report)
        assert link.startswith("https://") and link.endswith(
            (tmp_path / "read.token").read_text().split()[-1]
        )
        assert fetch(link, ssl.create_default_context(cafile=tmp_path / "ca.crt"))[0] == 200


def test_a_page_that_cannot_be_served_is_refused_before_the_job_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = opprofd("run", "--web-listen", address, "--", "touch", tmp_path / "ran", code=1)
    assert "cannot listen" in result.stderr and not (tmp_path / "ran").exists()


@pytest.mark.external
def test_a_served_recording_asks_nothing_of_other_hosts_and_says_when_its_server_has_gone(browser, recording):
    with Running("report", recording, "--web") as report:
        link = link_of(report)
        browser.open(link)
        await_data(browser)
        headline = browser.one("#verdict h2").text
        assert browser.errors() == []
        assert {urlsplit(url).netloc for url in browser.requests()} == {urlsplit(link).netloc}
    await_status(browser, "has stopped")
    assert "rank" in headline and browser.one("#verdict h2").text == headline


@pytest.mark.external
def test_the_live_page_grows_keeps_the_readers_place_and_gets_the_last_data(browser, start_job, tmp_path):
    job = start_job("numpy_loop.py")
    with Running("attach", job.pid, "--web", "--json", "-o", tmp_path / "run.opprof") as attach:
        browser.open(link_of(attach))
        wait_until(lambda: script(browser, "app.run?.jobs[0].edges.length > 3"), "a few intervals")
        await_status(browser, "Live")
        chosen = script(browser, "app.run.jobs[0].edges.slice(1, 3)")
        script(browser, f"store.set({{range: {chosen}}})")
        browser.one("#search").send_keys("multiply")
        before, end = script(browser, PLACE), script(browser, "app.run.jobs[0].end")

        wait_until(lambda: script(browser, "app.run.jobs[0].end") > end, "new data")
        assert script(browser, PLACE) == before
        assert script(browser, "[app.scope.view.since, app.scope.view.until]") == chosen

        job.finish()
        attach.finish()
        await_status(browser, "has ended")
        assert script(browser, "app.run.view({}).durationMs") == pytest.approx(
            attach.reports()[0]["duration_ms"]
        )


@pytest.mark.external
def test_top_lists_the_jobs_and_shows_one_at_a_time(browser, start_job, tmp_path):
    named = tmp_path / MARKUP
    named.write_text((JOBS / "numpy_loop.py").read_text())
    jobs = {
        "4711": start_job("numpy_loop.py", env={"SLURM_JOB_ID": "4711"}),
        "4712": start_job(named, env={"SLURM_JOB_ID": "4712"}),
    }
    with (
        Served() as daemon,
        Client(daemon.address) as client,
        Running("top", "--address", daemon.address, "--web") as top,
    ):
        browser.open(link_of(top))
        await_status(browser, "Live")
        assert "No data yet" in browser.one("main").text
        for job in jobs.values():
            client.attach(job.pid)
        wait_until(lambda: browser.texts("#served-jobs b") == list(jobs), "both jobs")
        first = wait_until(lambda: script(browser, PIDS), "the job that came first")
        for place, job in enumerate(jobs.values()):
            browser.all("#served-jobs button")[place].send_keys("\n")
            wait_until(lambda job=job: script(browser, PIDS) == [job.pid], "that job alone")
            browser.driver.back()
            wait_until(lambda: script(browser, PIDS) == first, "Back to return to the first")
        assert MARKUP in browser.one("#served-jobs").text and not browser.all("img")

        daemon.process.kill()
        await_status(browser, f"No answer from {daemon.address}")


def test_run_serves_the_page_while_its_job_runs(tmp_path):
    environment = ["env", f"JOB_FOLDER={tmp_path}", f"PYTHONPATH={JOBS}"]
    with Running("run", "--web", "--", sys.executable, JOBS / "numpy_loop.py", launcher=environment) as run:
        news = link_of(run).replace("/?", "/news?")
        run.wait_until(lambda: b'"version":"' in fetch(news)[1], "data")
        (tmp_path / "stop").touch()
        run.finish()
        assert "done" in run.stdout


def test_run_goes_on_serving_the_page_of_a_job_that_outlasts_its_profiling(tmp_path):
    environment = ["env", f"JOB_FOLDER={tmp_path}", f"PYTHONPATH={JOBS}"]
    job = sys.executable, JOBS / "numpy_loop.py"
    with Running("run", "--web", "-d", "3s", "--", *job, launcher=environment) as run:
        link = link_of(run)
        run.wait_until(lambda: b"no longer profiled" in fetch(link.replace("/?", "/news?"))[1], "the end")
        assert [fetch(link.replace("/?", "/news?"))[0] for _ in range(5)] == [200] * 5
        (tmp_path / "stop").touch()
        run.finish()

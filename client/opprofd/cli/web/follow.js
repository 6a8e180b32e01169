// Keeps a served page up to date. It runs after the page's own scripts, and uses their names.

const POLL_MS = 1000;
const following = { first: "", job: null, version: null, shownAt: null, hasEnded: false, wake: () => {} };

async function askServer(path, job) {
  const headers = { Authorization: `Bearer ${new URLSearchParams(location.search).get("token")}` };
  const response = await fetch(`${path}?${new URLSearchParams({ job })}`, { headers, signal: AbortSignal.timeout(path === "news" ? 30e3 : 600e3) });
  if (response.status === 401) throw new RangeError("This link is no longer valid. Open the one that opprofd printed last.");
  if (!response.ok) throw new RangeError(`No new data: ${await response.text()}.`);
  return response;
}

function drawServedJobs({ jobs, job: chosen }) {
  // The list's verdicts rest on the last minutes. The open job's must not contradict the one beneath it.
  const shown = following.job === chosen ? app.run?.jobs[0]?.verdict : null;
  jobs = jobs.map((job) => (job.key === chosen ? { ...job, ...shown } : job));
  const row = (job) =>
    el("li", { "data-key": job.key, class: job.outcome },
      el("button", { "aria-pressed": job.key === chosen, onclick: () => app.chooseJob(job.key) },
        el("b", {}, isolated(job.name)),
        el("span", { class: "faint" }, job.facts.map((fact, i) => [i > 0 && " · ", isolated(fact)])),
        el("span", { class: "outcome" }, OUTCOMES[job.outcome]),
        el("span", { class: "headline" }, withCode(job.headline))));
  keepingPlace(() => patch(app.slot, jobs.length > 0 && el("nav", { id: "served-jobs", "aria-label": "Jobs" }, el("ul", {}, jobs.map(row)))));
}

async function catchUp() {
  // Without a choice the reader stays with the job that came first, and Back returns to it.
  const chosen = store.state.job;
  const news = await (await askServer("news", chosen ?? following.first)).json();
  if (chosen === null) following.first = news.job;
  drawServedJobs(news);
  if (news.version && (news.job !== following.job || news.version !== following.version)) {
    if (news.job !== following.job) await app.show(null); // one job's figures must not stand under another's name
    await app.show(new Uint8Array(await (await askServer("data", news.job)).arrayBuffer()));
    Object.assign(following, { job: news.job, version: news.version, shownAt: Date.now() });
    drawServedJobs(news);
  }
  following.hasEnded = news.tone === "gone";
  app.status(news.text, news.tone);
}

(async () => {
  store.watch(["job"], () => following.wake());
  for (;;) {
    await catchUp().catch((error) => {
      const minutes = Math.floor((Date.now() - following.shownAt) / 60e3);
      const age = following.shownAt ? ` This data is ${minutes ? FORMAT.count(minutes) : "under 1"} min old.` : "";
      const cause = error instanceof RangeError ? error.message : "opprofd has stopped, or cannot be reached.";
      const wantsOther = (store.state.job ?? following.first) !== following.job;
      if (!following.hasEnded) app.status(cause + age, "gone");
      else if (wantsOther) app.status("Profiling has ended, and this page has only the marked job's data.", "gone");
    });
    await new Promise((resolve) => setTimeout((following.wake = resolve), following.hasEnded ? 10 * POLL_MS : POLL_MS));
  }
})();

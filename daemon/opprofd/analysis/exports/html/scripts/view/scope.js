// What the page is narrowed to, and the bar that says so.

// The store's choices, as far as this data has them.
function scopeOf(run, { job: jobId, range, baseline, against, rank }) {
  const byId = (id) => run.jobs.find((one) => one.id === id);
  const ofSide = (side) => (run.compares ? run.jobs.find((one) => one.side === side) : undefined);
  const job = byId(jobId) ?? ofSide("B") ?? run.jobs[0];
  const other = against === null ? ofSide("A") : byId(against);
  const isWithin = (one) => one && one[0] < job.end && one[1] > job.start;
  const selection = (of, times) => ({
    job: of.id,
    since: times?.[0] ?? null,
    until: times?.[1] ?? null,
    rank: of.ranks.some(({ id }) => id === rank) ? rank : null,
  });
  const now = selection(job, isWithin(range) ? range : null);
  const pinned = isWithin(baseline) ? selection(job, baseline) : null;
  const before = pinned ? isWithin(range) && pinned : other && other !== job && selection(other, null);
  const clock = clockOf(run.zones, job);
  return {
    run, job, clock,
    rank: now.rank,
    view: run.view(now),
    pinned: pinned && run.view(pinned),
    other: before && !pinned ? other : null,
    diff: before ? run.diff(before, now) : null,
    when: (view) => (view.isWhole ? "whole run" : clock.span(view.since, view.until)),
  };
}

const firstLooks = new Map();

// How a job is laid out. It is chosen once, so that neither a range nor new data rearranges the page under the reader.
function firstLook({ run, job }) {
  if (!firstLooks.has(job.id)) {
    const { host, gpu, limit } = run.view({ job: job.id });
    const [largest] = host?.parts ?? [];
    const onlyRunsOperators = largest?.activity === "operator" && largest.share > 0.75;
    firstLooks.set(job.id, {
      split: !gpu && onlyRunsOperators && host.phases[0].share < 0.75 ? "phase" : "activity",
      hasGpuFirst: limit?.by === "gpu" || (Boolean(gpu) && job.ranks.length > 1 && limit?.by !== "data"),
    });
  }
  return firstLooks.get(job.id);
}

// Jobs of one file may well run the same script. A side's name is left out where it is `said` already.
function jobName(run, job, said = "") {
  const isAlone = run.jobs.every((one) => one === job || one.side !== job.side);
  const title = dotted(!isAlone && [job.name, job.user], job.title);
  return job.side && job.side !== said ? `${job.side}: ${title}` : title;
}

// What a side of a diff is.
const sideName = (scope, view) =>
  dotted(scope.other && (view === scope.diff.a ? jobName(scope.run, scope.other, "A") : jobName(scope.run, scope.job, "B")), view.whose, scope.when(view));

const chooser = (id, label, current, options, choose) =>
  el("select", { id, "aria-label": label, onchange: ({ target }) => choose(target.value) },
    options.map(([value, text]) => el("option", { value, "data-key": value, selected: value === current ? "" : null }, text)));

function choicesBar(scope) {
  const { run, job, view, pinned, clock } = scope;
  const chip = (id, side, text, changes) =>
    el("button", { id, class: "chip", "aria-label": `Clear ${text}`, onclick: () => (store.set(changes), focusTimeline()) },
      side && el("b", { class: `side ${side}` }, side), text, el("span", { "aria-hidden": true }, "×"));
  const pin = () => (store.set({ baseline: [view.since, view.until], range: null }), focusTimeline());
  const jobs = run.jobs.map((one) => [one.id, jobName(run, one)]);
  const others = jobs.filter(([id]) => id !== job.id).map(([id, name]) => [id, `Compared with ${name}`]);
  const ranks = [["", `All ${FORMAT.count(job.ranks.length)} ranks`], ...job.ranks.map(({ id, label }) => [id, label])];
  return el("div", { id: "choices" },
    jobs.length > 1 && [
      chooser("job", "Job", job.id, jobs, (id) => app.chooseJob(id)),
      chooser("against", "Compare with", scope.other?.id ?? "", [["", "Not compared"], ...others],
        (against) => store.set({ against, baseline: null })),
    ],
    job.ranks.length > 1 && chooser("rank", "Rank", scope.rank ?? "", ranks, (rank) => store.set({ rank: rank || null })),
    pinned && chip("baseline", "A", clock.span(pinned.since, pinned.until), { baseline: null }),
    !view.isWhole && chip("range", pinned && "B", dotted(scope.when(view), FORMAT.time(view.until - view.since)), { range: null }),
    !view.isWhole && !pinned && el("button", { id: "compare", class: "action", onclick: pin }, "Compare with another range"),
    view.isWhole && el("span", { id: "prompt", class: pinned ? "asking" : "faint" },
      pinned ? "Now choose the second range on the charts." : dotted("Whole run", job.edges.length > 2 && "drag across the charts to narrow it")),
    kept(app.statusLine));
}

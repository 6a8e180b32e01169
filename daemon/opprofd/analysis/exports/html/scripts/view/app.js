// The page from top to bottom, and what the live page's script calls.

const app = {
  run: null,
  scope: null,
  main: el("main"),
  slot: el("div", { id: "slot" }),
  statusLine: el("span", { id: "status", role: "status" }),
  flame: null,
  latest: null,

  // Takes new data, or null for none yet. The reader's place is kept.
  async show(data) {
    const turn = (this.latest = {});
    const run = data && (await openRun(data));
    if (turn !== this.latest) return;
    this.run = run;
    this.draw();
    document.body.dataset.ready = Boolean(run);
  },

  // `tone` is "live", "stale" or "gone".
  status(text, tone = "live") {
    this.statusLine.className = tone;
    patch(this.statusLine, text);
  },

  chooseJob(job) {
    store.set({ job, range: null, baseline: null, against: null, rank: null, zoom: [], line: null });
  },

  draw() {
    const scope = (this.scope = this.run?.jobs.length ? scopeOf(this.run, store.state) : null);
    document.title = [...pageTitles(this.run, scope?.job), "opprofd"].join(" – ");
    keepingPlace(() => patch(this.main, scope ? wholePage(scope) : emptyPage(this.run)));
  },
};

function wholePage(scope) {
  const flame = flameSection(scope); // first, since links take the names of their files from it
  const tables = tableSections(scope);
  return [
    pageHeader(scope.run, scope), kept(app.slot), choicesBar(scope),
    verdictSection(scope), stepSection(scope), timeSection(scope), diffSection(scope),
    tables.leading, flame, tables.following, gapsSection(scope),
    el("footer", { class: "faint" },
      scope.view.command && ["In a terminal: ", el("code", {}, scope.view.command), ". "],
      !scope.view.isExact && "This range is added up from shorter ones, so the breakdown's rows may differ a little from a report's."),
  ];
}

const emptyPage = (run) => [
  pageHeader(run, null), kept(app.slot), el("div", { id: "choices" }, kept(app.statusLine)),
  card("empty", "No data yet", "", el("p", { class: "faint" }, "The page fills in when the first samples arrive."),
    run?.notes.map((note) => el("p", {}, withCode(note)))),
];

const card = (id, title, note, ...content) =>
  el("section", { id }, el("h2", {}, title, note && el("span", { class: "faint" }, note)), content);

const dotted = (...texts) => texts.flat().filter(Boolean).join(" · ");

// Its content is only made while it is open.
function disclosure(key, summary, content) {
  const onclick = (event) => (event.preventDefault(), store.toggle(key));
  return el("details", { "data-key": key, open: store.isOpen(key) ? "" : null },
    el("summary", { onclick }, summary), store.isOpen(key) && content());
}

function start() {
  const data = document.getElementById("data").textContent;
  followTheme();
  app.flame = flameGraph({ rangeText: (view) => app.scope.when(view) });
  document.body.append(app.main, tooltip.node, announcer);
  store.watch(["job", "range", "baseline", "against", "rank", "split", "heat", "open"], () => app.draw());
  let width = innerWidth;
  addEventListener("resize", () => width !== innerWidth && ((width = innerWidth), app.draw()));
  addEventListener("pointerdown", () => tooltip.hide(), true); // a finger never leaves what it tapped
  app.show(data || null).catch((error) => {
    patch(app.main, card("empty", "This page cannot be read", "",
      el("p", {}, `The file may be cut short, or this browser may be too old. Export it again, or try a newer browser. (${error})`)));
    document.body.dataset.ready = false;
  });
}

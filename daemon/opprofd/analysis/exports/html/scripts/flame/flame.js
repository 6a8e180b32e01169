// The flame graph: its controls, and its words. What the reader has chosen is in the store.

const FLAME = { crumbs: 4, longestCrumb: 32, cutWorthSaying: 0.005, coreWorthSaying: 0.05 };
const MEASURE_NAMES = { wall: "Wall", cpu: "CPU", operator: "Operators", gpu: "GPU" };
const CUT_STACKS = "(other)"; // which ends the stacks that were too small to keep whole
const CORE_WAITS = "(waiting for a core)"; // which is under no line, though the table of your code counts it there
const FLAME_CHOICES = ["measure", "threads", "fold", "mergeLines", "zoom", "search", "line"];

function threadTitle([{ main, role, thread }]) {
  if (main) return "the training thread";
  return role === "worker" ? `the workers' ${thread}` : role === "trainer" ? `thread ${thread}` : `other processes' ${thread}`;
}

const setText = (node, text) => node.textContent === text || node.replaceChildren(...isolated(text));

// The last answer, for as long as the arguments are the same objects.
function lastAnswer(compute) {
  let [known, answer] = [null, null];
  return (...given) => {
    if (!known?.every((one, i) => one === given[i])) [known, answer] = [given, compute(...given)];
    return answer;
  };
}

// `rangeText(view)` words a view's range of time.
function flameGraph({ rangeText = () => "" } = {}) {
  let run, view, diff; // as last given
  let shown; // what `choose` made of them
  let root, focus, search, isMarked;

  const surface = flameSurface({ describe, zoom });
  const tabs = el("div", { class: "tabs", role: "group", "aria-label": "Measure" });
  const scope = el("select", { id: "scope", "aria-label": "Threads", onchange: () => store.set({ threads: scope.value }) });
  const checkbox = (id, name) => el("input", { id, type: "checkbox", onchange: ({ target }) => store.set({ [name]: target.checked }) });
  const [folding, merging] = [checkbox("folding", "fold"), checkbox("merging", "mergeLines")];
  const input = el("input", {
    id: "search", type: "search", placeholder: "Function or file.py:line", "aria-label": "Search the flame graph",
    oninput: () => store.set({ search: input.value, line: null }, { replace: true }),
    onkeydown: (event) => event.key === "Enter" && goToMatch(),
  });
  const whose = el("p", { id: "flame-whose", class: "faint" });
  const found = el("output", { id: "found" });
  const elsewhere = el("button", { id: "elsewhere", class: "more", hidden: "", onclick: () => showMatch({}) }, "Show where it is");
  const crumbs = el("nav", { id: "crumbs", "aria-label": "Zoomed into" });
  const legend = el("p", { class: "legend" });
  const nothing = el("p", { class: "faint" }, "No stacks were taken in this selection.");
  const graph = el("div", {},
    el("div", { class: "controls" },
      tabs, scope, el("label", {}, folding, "Fold libraries"), el("label", {}, merging, "Merge lines"), input),
    whose, el("p", { class: "found" }, found, " ", elsewhere), crumbs, surface, legend,
    el("p", { id: "flame-keys", class: "hint" },
      "Click a box, or tap it twice, to zoom in. The arrow keys move, Enter zooms in, Backspace out and Esc all the way. / searches."));
  const node = el("div", { class: "flame" }, graph, nothing);
  const kept = keptNodes();

  // The measure and the threads that the store asks for, as far as this selection has them.
  const choose = lastAnswer((view, diff, wantedMeasure, wantedThreads) => {
    const sidesOf = (name) => (diff ? diff.stacks(name) : { b: view.stacks(name) });
    const measures = view.measures.filter(({ name }) => !diff || diff.a.measures.some((other) => other.name === name));
    const names = [wantedMeasure, run.weight, ...measures.map(({ name }) => name)];
    const measure = names.find((name) => measures.some((one) => one.name === name) && sidesOf(name)?.b);
    if (!measure) return null;
    const { a, b, per } = sidesOf(measure);
    const index = prefixIndex(b.tree);
    const owners = [[b, "ms"], [a, "beforeMs"]].flatMap(([stacks, side]) =>
      (stacks?.owners ?? []).map((owner) => ({ ...owner, side, scale: diff ? stacks.scale : 1 })));
    const all = [...Map.groupBy(owners, threadKey)].map(([key, own]) => ({ key, own, title: threadTitle(own) }));
    const threads = [wantedThreads, "main", "all"].find((key) => all.some((one) => one.key === key) || key === "all");
    const groups = all.filter(({ key }) => threads === "all" || key === threads).map(({ key, own, title }) => ({
      title,
      frame: boxFrame(title, "thread", "", 0, key),
      rows: own.map((owner) => ownerRows(index, owner, owner.side, owner.scale)),
    }));
    const isOtherCode = Boolean(diff) && diff.a.selection.job !== diff.b.selection.job;
    const counterparts = isOtherCode ? counterpartFiles(index, groups.flatMap(({ rows }) => rows)) : new Map();
    const isByThread = owners.some(({ thread }) => thread);
    const base = b.title + (isByThread ? ` of ${groups.length > 1 ? "all threads" : groups[0].title}` : "");
    return { measures, measure, stacks: b, per, index, all, threads, groups, base, isOtherCode, counterparts };
  });
  const searchFor = lastAnswer((index, text, line) =>
    (line || plainQuery(text) ? searchIn(index, line ? lineMatcher(line) : frameMatcher(text)) : null));
  const cutStacksOf = lastAnswer((index) => searchIn(index, ({ name, kind }) => kind === "group" && name === CUT_STACKS));
  const coreWaitsOf = lastAnswer((index) => searchIn(index, ({ name }) => name === CORE_WAITS));
  const framesFor = lastAnswer(drawnFrames);

  // What is searched for is never folded away.
  const grow = lastAnswer((shown, search, drawnAs, isFolding) => {
    const marked = new Set(search ? drawnAs.filter((_, i) => search.isHit[i]) : []);
    const folds = (frame) => isFolding && frame.kind === "library" && !marked.has(frame);
    isMarked = search && ((frame) => (frame.kind === "thread" ? search.matches(frame) : marked.has(frame)));
    return callTree({ index: shown.index, drawnAs, folds }, boxFrame(shown.base, "thread", "", 0, "root"), shown.groups);
  });

  function draw() {
    const { state } = store;
    shown = view && choose(view, diff, state.measure, state.threads);
    [graph.hidden, nothing.hidden] = [!shown, Boolean(shown)];
    if (!shown) return;
    const { index } = shown;
    folding.checked = state.fold ?? index.frames.some(({ kind }) => kind === "user");
    merging.checked = state.mergeLines ?? shown.isOtherCode; // an edit moves the lines below it
    const text = state.line ? placeText({ file: state.line[0], line: state.line[1] }) : state.search;
    if (input.value !== text) input.value = text;
    search = searchFor(index, state.search, state.line);
    root = grow(shown, search, framesFor(index, shown.counterparts, merging.checked), folding.checked);
    focus = nodeAlong(root, state.zoom);
    kept.round();
    drawControls();
    drawCrumbs();
    drawFound();
    drawLegend();
    surface.show(focus, { isMarked, isDiff: Boolean(diff) });
  }

  function drawControls() {
    arrange(tabs, shown.measures.map(({ name, title }) => {
      const tab = kept.get(`tab ${name}`, () =>
        el("button", { "data-measure": name, title, onclick: () => store.set({ measure: name }) }, MEASURE_NAMES[name]));
      return Object.assign(tab, { ariaPressed: name === shown.measure });
    }));
    arrange(scope, [...shown.all, { key: "all", title: "all threads" }].map(({ key, title }) =>
      kept.get(`thread ${key} ${title}`, () => el("option", { value: key }, isolatedText(capitalised(title))))));
    if (scope.value !== shown.threads) scope.value = shown.threads;
    scope.hidden = shown.all.length < 2;
    const label = (one, owner) => [owner, rangeText(one)].filter(Boolean).join(", ");
    const side = (one) => label(one, [shown.isOtherCode && jobName(run, run.jobs.find(({ id }) => id === one.selection.job), one === diff.a ? "A" : "B"), one.whose].filter(Boolean).join(", "));
    setText(whose, diff ? `From A (${side(diff.a) || "the first"}) to B (${side(diff.b) || "the second"}), in time for each ${shown.per}`
      : capitalised(label(view, shown.stacks.whose)));
  }

  function drawCrumbs() {
    const path = pathTo(focus);
    const crumb = (one, depth) => {
      const ids = idsTo(one);
      const label = depth ? cutTo(frameLabel(one.frame), FLAME.longestCrumb) : "All";
      const button = kept.get(`crumb ${ids} ${label}`, () => el("button", { onclick: () => store.set({ zoom: ids }) }, nameNode(label)));
      return Object.assign(button, { ariaCurrent: one === focus ? "location" : null });
    };
    const first = Math.max(1, path.length - FLAME.crumbs);
    const isAbsent = store.state.zoom.length > 0 && focus.frame.id !== store.state.zoom.at(-1);
    arrange(crumbs, [
      crumb(root, 0), first > 1 && el("span", {}, "…"), ...path.slice(first).map((one, i) => crumb(one, first + i)),
      el("b", {}, focus === root ? timeText(root) : figures(focus)),
      isAbsent && el("i", { class: "faint" }, "The box that was zoomed into is not in this graph."),
    ].filter(Boolean));
  }

  function timeText(time) {
    if (!diff) return FORMAT.time(time.ms);
    const change = !time.ms ? "gone" : !time.beforeMs ? "new" : figureText(time.ms / time.beforeMs - 1, { kind: "share", signed: true });
    return `${FORMAT.time(time.beforeMs)} → ${FORMAT.time(time.ms)} a ${shown.per}: ${changeText(time)} (${change})`;
  }

  // A share is of the whole graph, whatever the zoom.
  const figures = (time) => (diff ? timeText(time) : `${timeText(time)}, ${FORMAT.share(time.ms / root.ms)} of the ${shown.base}`);

  function drawFound() {
    const [whole, inside] = search ? [root, focus].map(search.timeIn) : [];
    const share = !diff && inside?.width ? `, ${FORMAT.share(inside.ms / focus.ms)} of that box` : "";
    const zoomed = focus === root || !search ? "" : ` Inside the zoomed box: ${inside.width ? timeText(inside) : "none"}${share}.`;
    const result = whole?.width ? `Matches: ${figures(whole)}.${zoomed}` : `No match in the ${shown.base}.`;
    const cutShare = search ? cutStacksOf(shown.index).timeIn(root).width / root.width : 0;
    const caveat = cutShare >= FLAME.cutWorthSaying ? ` More may be in the ${FORMAT.share(cutShare)} that is kept only as ${CUT_STACKS}.` : "";
    const coreShare = search && store.state.line ? coreWaitsOf(shown.index).timeIn(root).width / root.width : 0;
    const waits = coreShare >= FLAME.coreWorthSaying ? ` That is without its part of the ${FORMAT.share(coreShare)} spent waiting for a core.` : "";
    setText(found, search ? result + waits + caveat : "");
    elsewhere.hidden = !search || whole.width > 0 || !whereIs(search, {});
  }

  function drawLegend() {
    const key = (name, ...colours) => el("span", {}, colours.map((colour) => el("i", { class: colour })), name);
    const kinds = Object.entries(FRAME_KINDS).filter(([kind]) => shown.stacks.tree.files.some(([, one]) => one === kind));
    legend.replaceChildren(...(diff
      ? [key("more time in B", "more-1", "more-2", "more-3"), key("less", "less-1", "less-2", "less-3"), key("within 5%", "group"),
        key("gone", "gone"), el("span", { class: "faint" }, "A box is as wide as its time in A and B together.")]
      : kinds.map(([kind, name]) => key(name, kind))));
  }

  function describe(one) {
    const { frame } = one;
    const { scale, per } = shown.stacks;
    const perStep = per === "step" && scale ? `; ${FORMAT.time(one.ms * scale)} a step` : "";
    return [
      el("b", {}, nameNode(frame.name)),
      isPython(frame) && el("div", { class: "faint" }, nameNode(frame.line ? `${frame.file}:${frame.line}` : frame.file)),
      el("div", {}, isolated(figures(one) + (diff ? "" : `${perStep}; self ${FORMAT.time(one.selfMs)}`))),
    ].filter(Boolean);
  }

  function zoom(one) {
    store.set({ zoom: idsTo(one) });
  }

  function goToMatch() {
    const match = search && largestMatch(focus, search, isMarked);
    if (match) surface.focusOn(match);
  }

  // The choices under which a search finds something: the hinted rank or this one, then all ranks, then all the time.
  function whereIs(wanted, hints) {
    const { job, since, until } = view.selection;
    const hasRanks = run.jobs.find(({ id }) => id === job)?.ranks.length > 1;
    const ranks = new Set([(hasRanks ? hints.rankId : null) ?? store.state.rank, store.state.rank, null]);
    for (const range of new Set([store.state.range, null])) {
      for (const rank of ranks) {
        const place = locate(run.view({ job, rank, ...(range && { since, until }) }), wanted, hints);
        if (place) return { ...place, rank, range, ...(range !== store.state.range && { baseline: null }) };
      }
    }
    return null;
  }

  function showMatch(hints, line = store.state.line) {
    const wanted = line ? searchIn(prefixIndex(run.tree), lineMatcher(line)) : search;
    store.set({ ...whereIs(wanted, hints), zoom: [], ...(line && { line, search: "" }) });
    requestAnimationFrame(() => {
      (node.closest("section") ?? node).scrollIntoView();
      if (shown) input.focus({ preventScroll: true }), goToMatch();
    });
  }

  store.watch(FLAME_CHOICES, draw);
  addEventListener("showline", ({ detail: { frame, hints } }) => view && showMatch(hints, [frame.file, frame.line]));
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.defaultPrevented || (event.target === input && input.value) || !store.state.zoom.length) return;
    event.preventDefault();
    store.set({ zoom: [] });
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select") || !shown) return;
    event.preventDefault();
    input.focus();
  });

  // In a comparison, `nextView` is its second side.
  function update(nextRun, nextView, nextDiff = null) {
    if (nextRun.tree !== run?.tree) {
      const { files, frames } = nextRun.tree;
      knowFiles(files);
      knowKernels(frames.filter(([, file]) => files[file][1] === "kernel").map(([name]) => name));
    }
    [run, view, diff] = [nextRun, nextView, nextDiff];
    draw();
  }

  return Object.assign(node, { update });
}

// One step as a bar for the host, the GPU and the workers. Each part opens to its operators, modules and lines.

const STEP_BARS = [["host", "Host"], ["gpu", "GPU"], ["workers", "Workers"]];
const BAR_HINTS = { host: { role: "trainer" }, gpu: { measures: ["gpu", "operator"] }, workers: { role: "worker" } };
const SMALLEST_PART = 0.0005;
const MUCH_LONGER = 1.1;

const splitOf = (scope) => store.state.split ?? firstLook(scope).split;

const partKey = (part) => (part.activity ? `activity-${part.activity}` : `phase-${part.phase}`);
const partsOf = (bar, split) => (split === "phase" && bar.phases.length ? bar.phases : bar.parts).filter(({ share }) => share >= SMALLEST_PART);
const swatch = (part) => el("i", { class: `swatch ${partKey(part)}` });

const tile = (label, figure, note) =>
  el("div", { "data-key": label }, el("dt", {}, label), el("dd", {}, figure), el("dd", { class: "faint" }, note));

function whySlowest({ by, own_ms, median_own_ms, step_ms, wait_share }) {
  if (by === "wait") return `waits least for the others: ${FORMAT.share(wait_share)} of its time`;
  if (by === "sm") return `its GPU's multiprocessors are ${FORMAT.share(own_ms / step_ms)} busy, median ${FORMAT.share(median_own_ms / step_ms)}`;
  return `${by === "compute" ? "GPU compute" : "own time"} ${FORMAT.time(own_ms)} a step, median ${FORMAT.time(median_own_ms)}`;
}

function stepTiles({ view, job }) {
  const { steps, limit, slowest, communication } = view;
  const choose = () => store.set({ rank: slowest.id });
  return el("dl", { class: "tiles" },
    limit && tile("Limited by", limit.name, dotted(`${FORMAT.share(limit.share)} of the time`, job.ranks.length > 1 && limit.whose, limit.isWholeRun && !view.isWhole && "whole run")),
    steps && tile("Step time", FORMAT.time(steps.mean_ms), dotted(`mean of ${FORMAT.count(steps.count)}`, steps.unit, job.ranks.length > 1 && steps.whose)),
    slowest && tile("Slowest rank", el("button", { class: "action", onclick: choose }, slowest.label), whySlowest(slowest)),
    communication && tile("Exposed communication", FORMAT.share(communication.exposed_share),
      dotted(`of traced GPU time; computing hides ${FORMAT.share(communication.hidden_share)} of communication`, communication.whose)));
}

function stepSection(scope) {
  const { view, diff } = scope;
  const split = splitOf(scope);
  const sides = diff ? [["A", diff.a], ["B", diff.b]] : [["", view]];
  const bars = STEP_BARS.flatMap(([key, title]) => sides.map(([side, one]) => ({ key, title, side, bar: one[key] })));
  // Steps that are compared are drawn on one scale, with their parts in one order.
  const longest = diff?.per === "step" && Math.max(...bars.map(({ bar }) => bar?.step_ms ?? 0));
  const rows = bars.filter(({ bar }) => bar).map((row) => {
    const order = partsOf(bars.find(({ key, bar }) => key === row.key && bar).bar, split).map(partKey);
    const place = (part) => order.indexOf(partKey(part)) + 1 || order.length + 1;
    const parts = partsOf(row.bar, split).sort((a, b) => place(a) - place(b));
    return stepBar(row, parts, longest && row.bar.step_ms ? row.bar.step_ms / longest : 1);
  });
  const tiles = stepTiles(scope);
  if (!rows.length && !tiles.children.length) return null;
  const title = view.host?.step_ms || view.gpu?.step_ms ? "One step" : "The time at a glance";
  const isStretched = view.steps?.scale_ms > MUCH_LONGER * view.steps?.mean_ms && view.host?.step_ms;
  return card("step", title, dotted(diff && "B", scope.when(view)), tiles, rows,
    isStretched && el("p", { id: "stretched", class: "foot faint" },
      "The host's bar is longer than a step, since time outside the steps, such as start-up, is spread over them. Narrow the range to leave that out."),
    rows.length > 0 && el("div", { class: "foot" },
      el("div", { class: "switches", role: "group", "aria-label": "Split the time" }, ["activity", "phase"].map((by) =>
        el("button", { "data-key": by, "aria-pressed": by === split, onclick: () => store.set({ split: by }) }, `By ${by}`))),
      el("span", { class: "hint" }, "Choose a part to see its operators, modules and lines.")));
}

function stepBar({ key, title, side, bar }, parts, width) {
  const name = (part) => `${key}${side}/${partKey(part)}`;
  const figures = (part) => [FORMAT.share(part.share), part.step_ms != null && FORMAT.time(part.step_ms)];
  const tell = (part) => (event) =>
    tooltip.show(event, el("b", {}, part.name),
      el("div", {}, `${FORMAT.share(part.share)} of the time`, part.step_ms != null && `, ${FORMAT.time(part.step_ms)} a step`));
  const segment = (part) =>
    el("div", {
      class: `${partKey(part)}${store.isOpen(name(part)) ? " opened" : ""}`, "data-key": partKey(part), style: { flexGrow: 1000 * part.share },
      onclick: (event) => (store.toggle(name(part)), tell(part)(event)), onmousemove: tell(part), onmouseleave: () => tooltip.hide(),
    }, el("span", {}, el("b", {}, FORMAT.share(part.share)), el("span", {}, part.name)));
  const entry = (part) =>
    el("button", { "data-key": partKey(part), "aria-expanded": store.isOpen(name(part)), onclick: () => store.toggle(name(part)) },
      swatch(part), part.name, " ", el("span", { class: "faint" }, dotted(figures(part))));
  const inside = (part) => {
    const tables = part.open();
    return el("div", { class: "inside", "data-key": partKey(part) },
      el("h3", {}, swatch(part), part.name, " ", el("span", { class: "faint" }, dotted(figures(part), bar.whose))),
      tables.map((table) => keptTable(`${name(part)}/${table.id}`, table, { rows: 6, hints: BAR_HINTS[key] })),
      !tables.length && el("p", { class: "faint" }, "No operator, module or line is known for this part."));
  };
  return el("div", { class: "step-row", id: `bar-${key}${side}` },
    el("div", { class: "step-name" },
      el("b", {}, side && el("b", { class: `side ${side}` }, side), title),
      el("span", { class: "faint" }, dotted(bar.step_ms != null && FORMAT.time(bar.step_ms), bar.whose))),
    el("div", {},
      el("div", { class: "bar", "aria-hidden": true, style: { width: `${100 * width}%` } }, parts.map(segment)),
      el("div", { class: "parts", role: "group", "aria-label": dotted(side, title) },
        parts.map(entry), bar.note && el("span", { class: "hint" }, bar.note))),
    parts.filter((part) => store.isOpen(name(part))).map(inside));
}

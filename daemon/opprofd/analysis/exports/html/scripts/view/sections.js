// The sections that hold tables, the flame graph, and what was not measured.

// The tables that are in sight, by how their ids begin. All others are folded.
const HOST_TABLES = ["breakdown", "workers"];
const GPU_TABLES = ["gpu-breakdown", "kernels", "communication-communication-on", "communication-collectives", "gpu-gpus"];
const TABLES_AFTER_FLAME = ["operators", "lines"];
const tableWidgets = new Map();

// One widget for each key, so that its order, filter and scroll position outlast a new range.
function keptTable(key, table, options = {}) {
  const entry = tableWidgets.get(key) ?? tableWidgets.set(key, { node: tableWidget(key, options) }).get(key);
  if (entry.table !== table) entry.node.update((entry.table = table));
  return kept(entry.node);
}

function tableSections(scope) {
  const { view, job } = scope;
  const caption = (table) =>
    dotted(scope.diff && "B", job.ranks.length > 1 && !table.title.includes(table.whose) && table.whose, scope.when(view));
  const body = (table) => [
    table.note && el("p", { class: "note faint" }, withCode(table.note)),
    keptTable(table.id, table, { filter: table.id === "operators", rows: table.id === "operators" ? 12 : 8 }),
  ];
  const firstOf = (names) => names.flatMap((name) => view.tables.find(({ id }) => id.startsWith(name)) ?? []);
  const isGpuFirst = firstLook(scope).hasGpuFirst;
  const leading = firstOf(isGpuFirst ? [...GPU_TABLES, ...HOST_TABLES] : [...HOST_TABLES, ...GPU_TABLES]);
  const following = firstOf(TABLES_AFTER_FLAME);
  const rest = view.tables.filter((table) => !leading.includes(table) && !following.includes(table));
  const open = (table) => card(table.id, table.title, caption(table), body(table));
  const folded = (table) =>
    disclosure(`table/${table.id}`, [table.title, el("span", { class: "faint" }, dotted(FORMAT.count(table.all_rows), caption(table)))], () => body(table));
  return {
    leading: leading.map(open),
    following: [following.map(open), rest.length > 0 && card("tables", "More tables", "", rest.map(folded))],
  };
}

function flameSection(scope) {
  const { run, view, diff } = scope;
  const key = JSON.stringify([view.selection, diff?.a.selection]);
  if (app.flame.drawnFor?.run !== run || app.flame.drawnFor.key !== key) {
    app.flame.drawnFor = { run, key };
    app.flame.update(run, view, diff);
  }
  return view.measures.length > 0 && card("flame", diff ? "Flame graph of the change" : "Flame graph", "", kept(app.flame));
}

function diffSection(scope) {
  const { diff } = scope;
  if (!diff) return null;
  const { step } = diff;
  const signed = (value, kind) => `${value < 0 ? "−" : "+"}${FORMAT[kind](Math.abs(value))}`;
  const side = (name, view, ms) =>
    tile(name, ms == null ? `${FORMAT.time(view.until - view.since)} long` : `${FORMAT.time(ms)} a step`, sideName(scope, view));
  const [first, ...rest] = diff.tables;
  const body = (table) => keptTable(`diff/${table.id}`, table, { rows: 8 });
  return card("diff", "What changed from A to B", `times are for each ${diff.per}`,
    el("dl", { class: "tiles" },
      side("A", diff.a, step?.before_ms), side("B", diff.b, step?.after_ms),
      step && tile("Change", signed(step.change, "share"), `${signed(step.delta_ms, "time")} a step`)),
    diff.note && el("p", { class: "note faint" }, withCode(diff.note)),
    first && body(first),
    rest.map((table) => disclosure(`diff/${table.id}`, table.title, () => body(table))),
    diff.command && el("p", { class: "foot faint" }, el("span", {}, "Small changes may be noise. This judges that: ", el("code", {}, diff.command))));
}

function gapsSection({ run, job }) {
  const gaps = [...job.gaps, ...run.notes.map((note) => ["lost", "files", note])];
  const one = ([, name, cause, remedy]) =>
    [el("dt", {}, name), el("dd", {}, withCode(cause), remedy && el("span", { class: "faint" }, " → ", withCode(remedy)))];
  return card("gaps", "Not measured", "whole run", gaps.length ? el("dl", {}, gaps.map(one)) : el("p", {}, "Every source worked throughout."));
}

// The page, from top to bottom.

const data = JSON.parse(document.getElementById("data").textContent);
const flame = data.weight && flameGraph(data.flame, data.weight);
const OUTCOMES = { finding: "Bottleneck", hung: "Hung", no_bottleneck: "No bottleneck", cannot_tell: "Cannot tell" };

const section = (id, title, note, ...content) =>
  el("section", { id }, el("h2", {}, title, note && el("span", { class: "faint" }, note)), content);
const column = (title, kind, value, more = {}) => ({ title, kind, value, ...more });
const cutNote = (count) => count > 0 && el("p", { class: "faint" }, `${FORMAT.count(count)} smaller rows are left out.`);

function placeLink(frame, measures) {
  if (!flame) return place(frame);
  const onclick = () => flame.reveal(`${baseName(frame.file)}:${frame.line}`, measures);
  return el("button", { class: "link", onclick }, place(frame));
}

function themeSwitch() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const page = document.documentElement;
  const setDark = (wanted) => {
    page.dataset.theme = wanted ? "dark" : "light";
    dispatchEvent(new Event("themechange"));
  };
  setDark(dark.matches);
  dark.addEventListener("change", () => setDark(dark.matches));
  return el("button", { id: "theme", onclick: () => setDark(page.dataset.theme !== "dark") }, "Light / dark");
}

function header() {
  const started = data.start && `${data.start.slice(0, 10)} ${data.start.slice(11, 19)} UTC`;
  return el("header", {},
    el("div", {},
      el("h1", {}, data.title),
      el("p", { class: "faint" }, [...data.facts, started].filter(Boolean).join("  ·  "))),
    themeSwitch());
}

function finding({ kind, rank, share, message, frame, evidence, advice }, index) {
  const facts = [kind.replaceAll("_", " "), rank != null && `rank ${rank}`, share != null && `${FORMAT.share(share)} at stake`];
  const body = el("article", {},
    !index && !data.verdict.headline.includes(message) && el("h3", {}, message),
    el("p", { class: "tags" },
      facts.filter(Boolean).map((fact) => el("span", { class: "tag" }, fact)),
      frame && placeLink(frame, ["wall"])),
    evidence.length > 0 && el("ul", {}, evidence.map((line) => el("li", {}, withCode(line)))),
    advice && el("p", {}, el("b", {}, "Try: "), withCode(advice)));
  return index ? el("details", {}, el("summary", {}, message), body) : body;
}

function verdict() {
  const { outcome, headline } = data.verdict ?? {};
  return outcome && el("section", { id: "verdict", class: outcome },
    el("p", { class: "outcome" }, OUTCOMES[outcome]),
    el("h2", {}, withCode(headline)),
    data.findings.map(finding));
}

function overview() {
  const tiles = data.tiles.map(([label, figure, note]) =>
    el("div", {}, el("dt", {}, label), el("dd", {}, figure), el("dd", { class: "faint" }, note)));
  const phases = data.phases.filter(({ share }) => share > 0);
  const endMs = Math.max(...data.charts.map(({ points }) => points.at(-1)[0]));
  return el("section", { id: "overview" },
    el("dl", { class: "tiles" }, tiles),
    phases.length > 0 && [
      el("div", { class: "phases" }, phases.map(({ name, share, wall_ms }) =>
        el("i", { class: `phase-${name}`, title: `${name}: ${FORMAT.time(wall_ms)}`, style: { flexGrow: share } }))),
      el("p", { class: "legend" },
        phases.map(({ name, share }) => el("span", {}, el("i", { class: `phase-${name}` }), `${name} ${FORMAT.share(share)}`)),
        el("span", { class: "hint" }, "Sampled wall time of the training threads.")),
    ],
    data.charts.length > 0 && el("div", { class: "charts" }, data.charts.map((chart) => lineChart(chart, endMs))));
}

function callSites({ calls, cut, kernels }) {
  const callColumns = [
    column("Input shapes", "text", (call) => call.shapes || null),
    column("Types", "text", (call) => call.dtypes),
    column("Called from", "text", ({ frame }) => frame && `${frame.file}:${frame.line}`, {
      draw: ({ frame }) => placeLink(frame, ["operator"]),
    }),
    column("Module", "text", (call) => call.module),
    column("Phase", "text", (call) => call.phase),
    column("Calls", "count", (call) => call.calls),
    column("Total", "time", (call) => call.total_ms),
    column("Avg", "time", (call) => (call.calls ? call.total_ms / call.calls : null)),
    column("GPU", "time", (call) => call.gpu_ms),
  ];
  const kernelColumns = [["Kernel", "text"], ["Calls", "count"], ["GPU", "time"]].map(([title, kind], i) =>
    column(title, kind, (row) => row[i]));
  return [
    calls.length > 0 && sortableTable(callColumns, calls, { firstRows: 8, noun: "call sites" }),
    cutNote(cut),
    kernels.length > 0 && sortableTable(kernelColumns, kernels.sort((a, b) => b[2] - a[2]), { firstRows: 5, noun: "kernels" }),
  ];
}

function operators() {
  if (!data.operators.length) return null;
  const rows = data.operators.map((row, i) => ({ ...row, sites: data.sites[i] }));
  const figure = (group, title, kind, key) =>
    column(title, kind, (row) => row[group]?.[key], { group, draw: kind === "share" && ((row) => shareBar(row[group].share)) });
  const columns = [
    column("Operator", "text", (row) => row.name),
    figure("sampled", "Share", "share", "share"),
    figure("sampled", "Self", "time", "self_ms"),
    figure("sampled", "Total", "time", "total_ms"),
    figure("traced", "Share", "share", "share"),
    figure("traced", "Calls", "count", "calls"),
    ...["Self", "Total", "Avg", "Max", "GPU"].map((title) => figure("traced", title, "time", `${title.toLowerCase()}_ms`)),
  ];
  const details = ({ sites }) => sites.calls.length + sites.kernels.length > 0 && (() => callSites(sites));
  const table = sortableTable(columns, rows, { details, noun: "operators" });
  const oninput = ({ target }) => table.filter(({ name }) => name.toLowerCase().includes(target.value.trim().toLowerCase()));
  const note = rows.some(details)
    ? "Open a row for its shapes and call sites. Traced times cover the traced steps only."
    : "Sampled CPU time, over all threads.";
  return section("operators", "Operators", note,
    el("input", { id: "filter", type: "search", placeholder: "Filter operators", oninput }), table);
}

function lines() {
  const columns = [
    column("Line", "text", ({ frame }) => `${frame.file}:${frame.line}`, { draw: ({ frame }) => placeLink(frame, ["wall"]) }),
    column("Share", "share", (row) => row.share, { draw: (row) => shareBar(row.share) }),
    column("Wall", "time", (row) => row.wall_ms),
  ];
  return data.lines.length > 0 && section("lines", "Your code",
    "Sampled wall time of the training threads, charged to the innermost line that is yours.",
    sortableTable(columns, data.lines, { firstRows: 8, noun: "lines" }));
}

function moreTables() {
  const one = ({ title, note, columns, rows, cut }) =>
    el("details", {},
      el("summary", {}, title, el("span", { class: "faint" }, FORMAT.count(rows.length + cut))),
      note && el("p", { class: "faint" }, withCode(note)),
      sortableTable(columns.map(({ name, kind }, i) => column(name, kind, (row) => row[i])), rows),
      cutNote(cut));
  return data.tables.length > 0 && section("tables", "More tables", "", data.tables.map(one));
}

function gaps() {
  const one = ([name, cause, remedy]) =>
    [el("dt", {}, name), el("dd", {}, withCode(cause), remedy && el("span", { class: "faint" }, " → ", withCode(remedy)))];
  return section("gaps", "Not measured", "",
    data.gaps.length ? el("dl", {}, data.gaps.map(one)) : el("p", {}, "Every source worked throughout."));
}

document.title = `${data.title} – opprofd`;
document.body.append(
  el("main", {},
    header(), verdict(), overview(),
    flame && section("flame", "Flame graph", "Wall and CPU are sampled; operators and GPU are traced. They are never added.", flame),
    operators(), lines(), moreTables(), gaps(),
    el("footer", { class: "faint" }, "Made by opprofd. This file holds all its data and loads nothing.")),
  tooltip.node,
);

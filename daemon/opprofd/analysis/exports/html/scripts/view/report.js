// The page, from top to bottom.

const data = JSON.parse(document.getElementById("data").textContent);
const flame = data.weight && flameGraph(data.flame, data.weight);
const OUTCOMES = { finding: "Bottleneck", hung: "Hung", no_bottleneck: "No bottleneck", cannot_tell: "Cannot tell" };

const section = (id, title, note, ...content) =>
  el("section", { id }, el("h2", {}, title, note && el("span", { class: "faint" }, note)), content);

// A table's details are of traced calls, and every other line is of sampled time.
function placeLink({ file, line }, text, isTraced) {
  const place = el("span", { class: "place", title: `${file}:${line}` }, text);
  const onclick = () => flame.reveal(`${baseName(file)}:${line}`, [isTraced ? "operator" : "wall"]);
  return flame ? el("button", { class: "link", onclick }, place) : place;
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
      frame && placeLink(frame, `${frame.function} ${baseName(frame.file)}:${frame.line}`)),
    evidence.length > 0 && el("ul", {}, evidence.map((line) => el("li", {}, withCode(line)))),
    advice && el("p", {}, el("b", {}, "Try: "), withCode(advice)));
  return index ? el("details", {}, el("summary", {}, message), body) : body;
}

function verdict() {
  const { outcome, headline, summary } = data.verdict ?? {};
  return outcome && el("section", { id: "verdict", class: outcome },
    el("p", { class: "outcome" }, OUTCOMES[outcome]),
    el("h2", {}, withCode(headline)),
    data.findings.map(finding),
    summary && !headline.includes(summary) && el("p", {}, el("b", {}, "Time: "), summary));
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

function tableSection([id, table]) {
  const node = drawTable(table, placeLink);
  const oninput = ({ target }) => node.filter(target.value.trim().toLowerCase());
  return section(id, table.title, table.note,
    id === "operators" && el("input", { id: "filter", type: "search", placeholder: "Filter operators", oninput }), node);
}

function moreTables() {
  const one = (table) =>
    el("details", {},
      el("summary", {}, table.title, el("span", { class: "faint" }, FORMAT.count(table.all_rows))),
      table.note && el("p", { class: "faint" }, withCode(table.note)),
      drawTable(table, placeLink));
  return data.tables.length > 0 && section("tables", "More tables", "", data.tables.map(one));
}

function gaps() {
  const one = ([, name, cause, remedy]) =>
    [el("dt", {}, name), el("dd", {}, withCode(cause), remedy && el("span", { class: "faint" }, " → ", withCode(remedy)))];
  return section("gaps", "Not measured", "",
    data.gaps.length ? el("dl", {}, data.gaps.map(one)) : el("p", {}, "Every source worked throughout."));
}

const leads = ([id]) => ["breakdown", "workers"].includes(id);

function start() {
  document.title = `${data.title} – opprofd`;
  document.body.append(
    el("main", {},
      header(), verdict(), overview(),
      Object.entries(data.sections).filter(leads).map(tableSection),
      flame && section("flame", "Flame graph", "Wall and CPU are sampled, and the other tabs are traced. They are never added.", flame),
      Object.entries(data.sections).filter((one) => !leads(one)).map(tableSection), moreTables(), gaps(),
      el("footer", { class: "faint" }, "Made by opprofd. This file holds all its data and loads nothing.")),
    tooltip.node,
  );
}

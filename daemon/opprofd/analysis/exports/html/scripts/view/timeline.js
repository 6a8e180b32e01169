// The run over time: lanes above one clock. They are drawn in a box of 1000 by 100, which the browser stretches.

const LANE = { width: 1000, height: 100, tickWidth: 100, mostFindings: 4, outlier: 6, headroom: 1.7, fewSteps: 3 };

function roundUp(value, kind) {
  if (kind === "share" || !(value > 0)) return 1;
  const unit = kind === "bytes" ? 1024 ** Math.floor(Math.log2(value) / 10) : 1;
  const power = unit * 10 ** Math.floor(Math.log10(value / unit));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

// How far through the run a time is, from 0 to 1.
const across = ({ start, end }, ms) => Math.min(Math.max((ms - start) / (end - start || 1), 0), 1);
const laneX = (job, ms) => (LANE.width * across(job, ms)).toFixed(1);
const laneY = (share) => (LANE.height * (1 - Math.min(share, 1))).toFixed(1);
const placed = (job, from, to) => ({ left: `${100 * across(job, from)}%`, width: `${100 * (across(job, to) - across(job, from))}%` });

const stretched = (height, ...shapes) =>
  svg("svg", { viewBox: `0 0 ${LANE.width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true }, shapes);

const lane = (key, title, note, [top, bottom], drawing) =>
  el("figure", { class: `lane ${key}`, "data-key": title },
    el("figcaption", {}, el("b", {}, title), " ", note),
    el("div", { class: "drawing" }, el("div", { class: "scale" }, el("span", {}, top), el("span", {}, bottom)), drawing));

// A value holds for its whole slice, and nothing is drawn where none is known.
function levelsLane(job, key, { title, note, kind, values }, dots = []) {
  const sorted = Float64Array.from(values.filter((value) => value != null)).sort();
  const most = dots.reduce((before, [, ms]) => Math.max(before, ms), sorted.at(-1));
  // One step that compiles would flatten all others, so the scale stops short of it.
  const usual = key === "steps" ? sorted[Math.floor(0.8 * (sorted.length - 1))] : most;
  const level = sorted.at(-1) > LANE.outlier * usual ? usual : sorted.at(-1);
  const highest = roundUp(Math.min(most, LANE.headroom * level), kind);
  const [line, area] = [[], []];
  values.forEach((value, i) => {
    if (value == null) return;
    const [from, to, y] = [laneX(job, job.edges[i]), laneX(job, job.edges[i + 1]), laneY(value / highest)];
    line.push(`${values[i - 1] == null ? "M" : "L"}${from} ${y}H${to}`);
    area.push(`M${from} ${LANE.height}V${y}H${to}V${LANE.height}Z`);
  });
  const points = dots.map(([at, ms]) => `M${laneX(job, at)} ${laneY(ms / highest)}h0`);
  return lane(key, title, note, [(most > 1.001 * highest ? "≥ " : "") + FORMAT[kind](highest).replace(/\.0+(?= |%|$)/, ""), "0"],
    stretched(LANE.height, Object.entries({ area, line, points }).map(([name, path]) => svg("path", { class: name, d: path.join("") }))));
}

function stackLane(job, layers, whose) {
  const floors = job.edges.map(() => 0);
  const paths = layers.map((layer) => {
    const boxes = layer.share.map((share, i) => {
      if (!share) return "";
      const floor = laneY(floors[i]);
      return `M${laneX(job, job.edges[i])} ${floor}V${laneY((floors[i] += share))}H${laneX(job, job.edges[i + 1])}V${floor}Z`;
    });
    return svg("path", { class: partKey(layer), d: boxes.join("") });
  });
  const visible = layers.filter((layer) => layer.share.some((share) => share >= 0.03));
  const note = [dotted("share of the host's time", whose), el("span", { class: "key" }, visible.map((one) => el("span", {}, swatch(one), one.name)))];
  return lane("stack", "Breakdown", note, ["100%", "0"], stretched(LANE.height, paths));
}

// A finding that names no time holds for the whole run.
function markRows({ job, clock, rank }) {
  const findings = job.findings.slice(0, LANE.mostFindings).map((finding) => {
    const { since_unix_ms: since, until_unix_ms: until } = finding;
    const [from, to] = since == null ? [job.start, job.end] : [since, until];
    const whose = job.ranks.length > 1 && job.ranks.find(({ id }) => id === finding.rankId)?.label;
    return el("div", { class: `mark finding ${finding.kind}${since == null ? " throughout" : ""}` },
      el("i", { style: placed(job, from, to) }),
      el("span", { class: "indent", style: { flexBasis: `${100 * across(job, from)}%` } }),
      el("b", {}, dotted(findingName(finding), whose, since == null ? "whole run" : clock.span(from, to))));
  });
  const traced = job.marks.filter((mark) => mark.kind === "traced" && (!rank || !mark.rankId || mark.rankId === rank));
  const spans = new Map(traced.map(({ start, end }) => [laneX(job, start), placed(job, start, end)]));
  return [findings, spans.size > 0 && el("div", { class: "mark traced" }, el("em", {}, "traced"), [...spans.values()].map((style) => el("i", { style })))];
}

// What is known of one slice, for the pointer, a finger or the keyboard.
function sliceFacts({ job }, series, layers, i) {
  const [from, to] = job.edges.slice(i, i + 2);
  const shown = layers.filter(({ share }) => share[i] >= 0.005).sort((a, b) => b.share[i] - a.share[i]).slice(0, 6);
  const marks = job.marks.filter(({ start, end }) => start < to && end >= from && end !== (start < end ? from : null));
  return [
    series.step_ms[i] != null && ["Step time", FORMAT.time(series.step_ms[i])],
    ...shown.map((layer) => [layer.name, dotted(FORMAT.share(layer.share[i]), layer.step_ms[i] != null && FORMAT.time(layer.step_ms[i])), layer]),
    ...series.gauges.map(({ title, kind, values }) => values[i] != null && [title, FORMAT[kind](values[i])]),
    ...[...new Set(marks.map(({ kind, finding }) => (kind === "finding" ? findingName(job.findings[finding]) : MARK_NAMES[kind])))].map((name) => [name, ""]),
  ].filter(Boolean);
}

const MARK_NAMES = { traced: "a traced window", gap: "not profiled" };

function timeSection(scope) {
  const { run, job, clock } = scope;
  const series = run.series({ job: job.id, rank: scope.rank });
  const heat = heatOf(scope);
  const layers = splitOf(scope) === "phase" ? series.phases : series.activities;
  const isKnown = (values) => values.some((value) => value != null);
  const whose = job.ranks.length > 1 && series.whose;
  const dots = series.single_steps ?? [];
  const hasCharts = job.edges.length > 2 || dots.length > LANE.fewSteps;
  const steps = { title: "Step time", note: dotted(dots.length ? "mean, and a dot for each step" : "mean", whose), kind: "time", values: series.step_ms };
  const room = Math.max(4, (Math.min(document.documentElement.clientWidth, 1320) - 120) / LANE.tickWidth);
  const ticks = clock.ticks(room).filter(([ms]) => across(job, ms) < 1 - 0.6 / room);
  const axis = el("div", { class: "axis" }, ticks.map(([ms, label]) => el("span", { style: { left: `${100 * across(job, ms)}%` } }, label)));
  const tiles = job.tiles.filter(([label]) => !["Step time", "Limit"].includes(label));
  const describe = ({ slice, rank }) =>
    rank == null ? [whose, sliceFacts(scope, series, layers, slice)] : heatFacts(heat, rank, slice);
  brush.update(scope, heat, describe);
  return card("time", "Through the run", dotted(scope.other && "B", `times in ${clock.zoneName()}`),
    tiles.length > 0 && el("p", { id: "totals", class: "note faint" }, "Totals: ", wholeRunNote(scope)),
    el("dl", { class: "tiles small" }, tiles.map((one) => tile(...one))),
    (hasCharts || heat) && [
      el("div", { id: "lanes", ...brush.pointerHandlers },
        hasCharts && el("div", { id: "charts", ...brush.keyHandlers("Time. Arrows move, and with Shift they choose a range.") },
          markRows(scope),
          isKnown(series.step_ms) && levelsLane(job, "steps", steps, dots),
          layers.length > 0 && stackLane(job, layers, whose)),
        heat && heatLane(scope, heat),
        hasCharts && series.gauges.map((gauge) => levelsLane(job, "gauge", { ...gauge, note: dotted(gauge.note, whose) })),
        axis, kept(brush.overlay)),
      job.edges.length > 2 && el("p", { class: "hint foot" },
        "Drag over a range to narrow the page, and Shift-drag a second one to compare. ",
        el("span", { class: "keys" }, "Keys: arrows move, Shift and arrows choose, Esc clears.")),
    ]);
}

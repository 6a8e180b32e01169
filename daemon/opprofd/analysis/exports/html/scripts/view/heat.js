// The heat map of ranks over time. Where ranks must share a row, it shows their highest value, so no straggler is averaged away.

const HEAT = { mostRows: 64, levels: 8, fullExcess: [0.15, 0.25, 0.5], timesJitter: 10, listed: 3, listedExcess: 0.05, mostLabels: 16 };
const heatMaps = new WeakMap();

// Of two ranks it is the faster one.
function lowerMedian(values) {
  const known = Float64Array.from(values.filter((value) => value != null)).sort();
  return known[(known.length - 1) >> 1] ?? null;
}

function filledFromNearest(row) {
  const known = row.flatMap((value, i) => (value == null ? [] : i));
  let at = 0;
  return row.map((_, i) => {
    while (Math.abs(known[at + 1] - i) < Math.abs(known[at] - i)) at++;
    return row[known[at]];
  });
}

function heatOf({ run, job }) {
  const maps = heatMaps.get(job) ?? heatMaps.set(job, { all: run.heat({ job: job.id }), drawn: new Map() }).get(job);
  const measures = maps.all?.measures.filter(({ values }) => values.some((row) => row.some((value) => value != null))) ?? [];
  const measure = measures.find(({ id }) => id === store.state.heat) ?? measures[0];
  if (measure && !maps.drawn.has(measure)) maps.drawn.set(measure, colourHeat(job, measures, measure));
  return maps.drawn.get(measure) ?? null;
}

// The excess that gets the strongest colour. Where figures are steady, a small one shows; where they jitter, that stays pale.
function fullExcess(values, wholes) {
  const changes = values.flatMap((row) => row.map((value, i) => (value == null || row[i - 1] == null ? null : Math.abs(value - row[i - 1]) / wholes[i])));
  const jitter = lowerMedian(changes.filter(Number.isFinite)) ?? 0;
  return HEAT.fullExcess.find((excess) => excess >= HEAT.timesJitter * jitter) ?? HEAT.fullExcess.at(-1);
}

// A rank's own work is coloured by how far it exceeds the median rank's at that time, as a share of the step.
function colourHeat(job, measures, measure) {
  const { values, kind } = measure;
  const slices = job.edges.slice(1).map((_, i) => i);
  const mediansOf = (rows) => slices.map((i) => lowerMedian(rows.map((row) => row[i])));
  // Ranks are not all traced in the same slice, so each is represented by its trace that is nearest in time.
  const medians = mediansOf(measure.id === "compute" ? values.map(filledFromNearest) : values);
  const isExcess = ["own", "compute", "sm"].includes(measure.id);
  const steps = measures.find(({ id }) => id === "step");
  const wholes = kind === "share" ? slices.map(() => 1) : steps ? mediansOf(steps.values) : medians;
  const excess = (rank, i) => (values[rank][i] - medians[i]) / (wholes[i] || medians[i] || 1);
  const highest = isExcess ? fullExcess(values, wholes) : roundUp(values.reduce((most, row) => Math.max(most, ...row), 0), kind);
  const perRow = 2 ** Math.max(0, Math.ceil(Math.log2(values.length / HEAT.mostRows)));
  const rows = Math.ceil(values.length / perRow);

  function worst(row, i) {
    let found = row * perRow;
    for (let rank = found; rank < Math.min((row + 1) * perRow, values.length); rank++) {
      if ((values[rank][i] ?? -1) > (values[found][i] ?? -1)) found = rank;
    }
    return found;
  }

  const paths = Array.from({ length: HEAT.levels }, () => []);
  const xs = job.edges.map((edge) => laneX(job, edge));
  for (let row = 0; row < rows; row++) {
    for (const i of slices) {
      const rank = worst(row, i);
      if (values[rank][i] == null) continue;
      const strength = (isExcess ? excess(rank, i) : values[rank][i]) / highest;
      const level = Math.min(Math.max(Math.floor(strength * HEAT.levels), 0), HEAT.levels - 1);
      paths[level].push(`M${xs[i]} ${row}H${xs[i + 1]}v${rows > HEAT.mostLabels ? 1 : 0.92}H${xs[i]}Z`);
    }
  }
  return { job, measures, measure, medians, isExcess, excess, highest, perRow, rows, worst, paths: paths.map((path) => path.join("")) };
}

// The ranks that exceed the median most in the chosen range.
function furthestBehind({ job, measure, excess, highest }, { since, until }) {
  const inRange = job.edges.slice(1).flatMap((end, i) => (end > since && end <= until ? [[i, end - job.edges[i]]] : []));
  const means = job.ranks.map((rank, index) => {
    const known = inRange.filter(([i]) => measure.values[index][i] != null);
    const sum = (term) => known.reduce((total, [i, ms]) => total + term(i) * ms, 0);
    return [rank, sum((i) => excess(index, i)) / sum(() => 1)];
  });
  return means.filter(([, mean]) => mean >= Math.max(HEAT.listedExcess, highest / 4)).sort((a, b) => b[1] - a[1]).slice(0, HEAT.listed);
}

function heatFacts({ job, measures, measure, medians }, rank, i) {
  const text = ({ kind }, value) => (value == null ? "not measured" : FORMAT[kind](value));
  const facts = measures.flatMap((one) => [
    [one.title, text(one, one.values[rank][i])],
    ...(one === measure ? [["the median rank's", text(one, medians[i])]] : []),
  ]);
  return [dotted(job.ranks[rank].label, job.ranks[rank].host), facts];
}

function heatLane(scope, heat) {
  const { job, measures, measure, isExcess, perRow, rows } = heat;
  const rowStyle = (row) => ({ top: `${(100 * row) / rows}%`, height: `${100 / rows}%` });
  const every = rows > HEAT.mostLabels ? Math.ceil(rows / 8) : 1;
  const labels = job.ranks.flatMap(({ label }, index) =>
    index % (every * perRow) ? [] : el("span", { style: rowStyle(index / perRow) }, label));
  const chosen = job.ranks.findIndex(({ id }) => id === scope.rank);
  const behind = isExcess ? furthestBehind(heat, scope.view) : [];
  const ofWhole = (share) => `${FORMAT.share(share)} of ${measure.kind === "share" ? "the time" : "a step"}`;
  const ramp = heat.paths.map((_, level) => el("i", { class: `level-${level}` }));
  const height = Math.min(Math.max(rows * 14, Math.min(rows * 22, 110)), 256);
  return el("figure", { id: "heat", class: `lane ${isExcess ? "warm" : "cool"}` },
    el("figcaption", {},
      el("b", {}, "Ranks"),
      chooser("heat-measure", "What the heat map shows", measure.id, measures.map(({ id, title }) => [id, title]), (id) => store.set({ heat: id })),
      behind.map(([{ id, label }, mean]) =>
        el("button", { class: "action behind", "data-key": id, onclick: () => store.set({ rank: id }) }, `${label} is behind by ${ofWhole(mean)}`)),
      el("span", { class: "key" },
        perRow > 1 && el("span", {}, `highest of ${perRow} ranks a row`),
        el("span", {}, isExcess ? "median rank" : "0", el("span", { class: "ramp" }, ramp),
          isExcess ? `${ofWhole(heat.highest)} more` : FORMAT[measure.kind](heat.highest)))),
    el("div", {
      id: "ranks-map", class: "drawing", style: { height: `${height}px` },
      ...brush.keyHandlers("Ranks over time. Arrows move, and Enter narrows the page to a rank."),
    },
      el("div", { class: "labels" }, labels),
      stretched(rows, heat.paths.map((d, level) => svg("path", { class: `level-${level}`, d }))),
      chosen >= 0 && el("div", { class: "chosen", style: rowStyle(Math.floor(chosen / perRow)) }),
      kept(brush.rowCursor)));
}

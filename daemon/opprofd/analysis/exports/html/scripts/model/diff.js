// Two views side by side, for an average rank: in time a step if both count the same steps, and else a second.

const DIFF_TABLES = [
  { id: "breakdown", title: "Breakdown", from: "bar-host", keys: ["what", "line"], time: "wall" },
  { id: "activities", title: "Activities", from: "bar-host", keys: ["name"], time: "wall" },
  { id: "phases", title: "Phases", from: "bar-host", keys: ["phase"], time: "wall" },
  { id: "workers", title: "Workers, all together", from: "bar-workers", keys: ["what", "line"], time: "wall" },
  { id: "gpu", title: "GPU, traced", from: "bar-gpu", keys: ["what", "line"], time: "wall", isTraced: true },
  { id: "kernels", title: "Kernels, traced", from: "kernels", keys: ["kernel"], time: "GPU", isTraced: true },
  { id: "operators", title: "Operators, sampled CPU time", from: "operators", keys: ["operator"], time: "sampled self" },
  { id: "traced", title: "Operators, traced", from: "operators", keys: ["operator"], time: "traced self", isTraced: true },
  { id: "lines", title: "Your code", from: "lines", keys: ["line"], time: "wall" },
];

class RunDiff {
  #fileEnds;

  constructor(a, b) {
    [this.a, this.b] = [a, b];
    const [before, after] = [a.steps, b.steps];
    const agree = before && after && before.unit === after.unit && before.method === after.method;
    this.per = agree && a.units("step", false) && b.units("step", false) ? "step" : "second";
    const [before_ms, after_ms] = [before?.mean_ms, after?.mean_ms];
    this.step = agree ? { before_ms, after_ms, delta_ms: after_ms - before_ms, change: after_ms / before_ms - 1 } : null;
    const why = !(before && after) ? `No steps were counted in ${before ? "B" : after ? "A" : "either"}`
      : agree ? "Too much of the time lies in no step" : `A counts “${before.unit}” and B counts “${after.unit}”`;
    this.note = this.per === "step" ? "" : `${why}, so the times are for each second that was profiled.`;
  }

  // `opprofd diff` takes one file for each side.
  get command() {
    const [a, b] = [this.a, this.b].map((view) => view.job.head);
    if (a.files.length !== 1 || b.files.length !== 1) return "";
    const job = [...(a.job ? ["--job-a", a.job] : []), ...(b.job ? ["--job-b", b.job] : [])];
    return ["opprofd diff", ...new Set([...a.files, ...b.files]), ...job, ...this.a.flags("-a"), ...this.b.flags("-b")].join(" ");
  }

  // The factor for each side's sums, or null if a side has nothing to divide by.
  #scales(isTraced) {
    const scales = (per) => [this.a, this.b].map((view) => quotient(1, view.units(per, isTraced)));
    const per = [this.per, "second"].find((per) => scales(per).every(Boolean));
    return per && { per, scales: scales(per) };
  }

  get tables() {
    return keepAs(this, "tables", DIFF_TABLES.flatMap((table) => this.#table(table) ?? []));
  }

  #table({ id, title, from, keys, time, isTraced = false }) {
    const [basis, sums] = [this.#scales(isTraced), [this.a, this.b].map((view) => view.sum(from))];
    if (!basis || !sums.every((sum) => sum?.column(time).some(Boolean))) return null;
    const records = sums.flatMap((sum, side) =>
      sum.records().map((row) => ({ side, cells: keys.map((key) => row[key]), ms: row[time] * basis.scales[side] })));
    const keyOf = ({ cells }) => JSON.stringify(cells.map((cell) => (cell?.file ? [this.#fileKey(cell.file), cell.function, cell.line] : cell)));
    const rows = groupsOf(records.filter(({ ms }) => ms), keyOf).map((same) => {
      const [before, after] = [0, 1].map((side) => sumOf(same, (row) => (row.side === side) * row.ms));
      return [...same.at(-1).cells, before, after, after - before, quotient(after - before, before)];
    });
    const named = (key) => ({ name: ["what", "name"].includes(key) ? "activity" : key, kind: key === "line" ? "frame" : "text" });
    const figures = [{ name: "A", kind: "time" }, { name: "B", kind: "time" }, { name: "change", kind: "time", signed: true }];
    const note = basis.per === this.per ? "" : "For each second that was traced.";
    const columns = [...keys.map(named), ...figures, { name: "relative", kind: "share", signed: true }];
    return plainTable({ id, title, note, whose: "" }, columns, rows.sort((a, b) => Math.abs(b.at(-2)) - Math.abs(a.at(-2))));
  }

  // Two checkouts of one program differ in their folders, so a file goes by the end that tells it from its namesakes.
  #fileKey(file) {
    const { files, fileEnds } = this.a.job.data.tree;
    return (this.#fileEnds ??= new Map(files.map(([path], place) => [path, fileEnds[place]]))).get(file);
  }

  stacks(name) {
    const [basis, sides] = [this.#scales(isTracedMeasure(name)), [this.a, this.b].map((view) => view.stacks(name))];
    if (!basis || !sides.every(Boolean)) return null;
    const [a, b] = sides.map((stacks, side) => ({ ...stacks, per: basis.per, scale: basis.scales[side] }));
    return { per: basis.per, a, b };
  }
}

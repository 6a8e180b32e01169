// One step as a bar, by activity and by phase, from the rows of data/bars.py.

const frameKey = (frame) => frame && `${frame.file}:${frame.line} ${frame.function}`;
const BAR_INSIDES = [
  { id: "operators", title: "Operators and waits", column: { name: "activity", kind: "text" }, read: (row) => row.what },
  { id: "modules", title: "Modules", column: { name: "module", kind: "text" }, read: (row) => row.module },
  { id: "lines", title: "Lines", column: { name: "line", kind: "frame" }, read: (row) => row.line },
];
const wallOfRows = (rows) => sumOf(rows, (row) => row.wall);
const largestGroups = (rows, keyOf) => groupsOf(rows, keyOf).sort((a, b) => wallOfRows(b) - wallOfRows(a));

function barOfRows(rows, step_ms, whose) {
  const wall_ms = wallOfRows(rows);
  const figures = (own) => ({ share: wallOfRows(own) / wall_ms, wall_ms: wallOfRows(own), step_ms: step_ms && (step_ms * wallOfRows(own)) / wall_ms });
  const inside = (own) =>
    BAR_INSIDES.flatMap(({ id, title, column, read }) => {
      const groups = largestGroups(own.filter(read), (row) => (column.kind === "frame" ? frameKey(read(row)) : read(row)));
      const columns = [column, step_ms && { name: "a step", kind: "time" }, { name: "share", kind: "share" }, { name: "time", kind: "time" }];
      const cells = (same, sum = figures(same)) => [read(same[0]), ...(step_ms ? [sum.step_ms] : []), sum.share, sum.wall_ms];
      const saysMore = groups.length > 1 || (groups.length && read(groups[0][0]) !== own[0].name);
      return saysMore ? plainTable({ id, title, whose }, columns.filter(Boolean), groups.map((same) => cells(same))) : [];
    });
  const split = (by, name) => largestGroups(rows, (row) => row[by]).map((own) => ({ [by]: own[0][by], name: own[0][name], ...figures(own), open: () => inside(own) }));
  return wall_ms ? { whose, step_ms, wall_ms, note: "", parts: split("activity", "name"), phases: "phase" in rows[0] ? split("phase", "phase") : [] } : null;
}

const plainTable = (head, columns, rows) => ({
  view: "", note: "", isWholeRun: false, details: null, all_rows: rows.length, ...head, rows,
  columns: columns.map((column) => ({ group: "", additive: column.kind === "share" && !column.signed, decimals: null, ...column })),
});

function barOfView(view, id, step_ms) {
  const { rank, parts } = view.leading;
  return barOfRows(view.sum(id, parts)?.records() ?? [], step_ms, view.whoseIs(rank));
}

// From the traced windows if there are any, and else from the GPU's load and what the host waited for.
function gpuBarOfView(view) {
  const { rank, parts, steps } = view.leading;
  const traced = view.sum("bar-gpu", parts)?.records();
  const rows = traced ?? view.sum("bar-load", parts)?.records() ?? [];
  const step_ms = traced ? quotient(wallOfRows(rows), sumOf(parts, (part) => part.gpu_steps)) : (steps?.scale_ms ?? null);
  const bar = barOfRows(rows, step_ms, view.whoseIs(rank));
  return bar && { ...bar, note: traced ? "In the traced steps." : "From the GPU's load and the host's waits. Tracing names the kernels." };
}

// Step figures of several parts. Those of one part are the report's own.

const MOSTLY_STEPPING = 0.8;

// The slowest of those that count in the commonest unit, as the report chooses among processes.
function slowestSteps(all) {
  const counted = all.filter((steps) => steps?.method === "counted");
  const units = groupsOf(counted.length ? counted : all.filter(Boolean), ({ unit }) => unit);
  const most = Math.max(...units.map(({ length }) => length));
  return mostBy(units.filter(({ length }) => length === most).flat(), ({ mean_ms }) => mean_ms) ?? null;
}

// `parts` are one rank's. It has several trainers if it was restarted.
const stepsOfParts = (parts) =>
  slowestSteps(groupsOf(parts.flatMap(({ trainers }) => trainers), ({ pid }) => pid).map(stepsOfProcess));

function stepsOfProcess(pieces) {
  const stepping = pieces.filter(({ steps }) => steps);
  if (pieces.length === 1 || !stepping.length) return pieces[0].steps;
  const counted = (same) => sumOf(same, ({ steps }) => steps.count * steps.mean_ms);
  const same = mostBy(groupsOf(stepping, ({ steps }) => `${steps.method} ${steps.unit}`), counted);
  const all = same.map(({ steps }) => steps);
  const count = sumOf(all, (steps) => steps.count);
  const mean_ms = quotient(counted(same), count) ?? all[0].mean_ms;
  const [min_ms, max_ms] = [leastBy(all, (steps) => steps.min_ms).min_ms, mostBy(all, (steps) => steps.max_ms).max_ms];
  // Time without a step's end may lie in a long step. What is left lies in none.
  const wallMs = sumOf(pieces, ({ wall_ms }) => wall_ms);
  const silentMs = wallMs - sumOf(stepping, ({ wall_ms }) => wall_ms);
  const overdueMs = sumOf(all, (steps) => steps.overdue_ms) + silentMs;
  const uncountedMs = Math.max(wallMs - counted(same) - 2 * (max_ms ?? mean_ms), 0);
  const outsideMs = Math.min(overdueMs + sumOf(all, (steps) => steps.startup_ms), uncountedMs);
  const isMostly = counted(same) >= MOSTLY_STEPPING * (counted(same) + Math.min(overdueMs, uncountedMs));
  const scale_ms = isMostly ? (mean_ms * wallMs) / (wallMs - outsideMs) : null;
  return { method: all[0].method, unit: all[0].unit, count, mean_ms, min_ms, max_ms, scale_ms };
}

// What a rank does between its waits for the others, on its host and on its GPU.
function workOfParts(parts, steps = stepsOfParts(parts)) {
  const wallMs = sumOf(parts, (part) => part.wall_ms);
  const share = (read) => quotient(sumOf(parts, read), wallMs);
  const wait = share((part) => part.waited_ms);
  const traced = parts.filter((part) => part.gpu_time && part.gpu_steps);
  const hasSmLoad = parts.some((part) => part.sm_load != null);
  return {
    wait,
    data: share((part) => part.data_ms),
    collective: share((part) => part.collective_ms),
    step: steps?.mean_ms ?? null,
    own: steps && wait !== null ? (1 - wait) * steps.mean_ms : null,
    // A collective that waits keeps a GPU busy, but holds few of its multiprocessors.
    sm: steps && hasSmLoad ? share((part) => part.sm_load * part.wall_ms) * steps.mean_ms : null,
    compute: quotient(sumOf(traced, (part) => part.gpu_time.compute_ms), sumOf(traced, (part) => part.gpu_steps)),
  };
}

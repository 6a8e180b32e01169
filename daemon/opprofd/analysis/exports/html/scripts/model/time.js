// A figure for each slice: of one rank for the charts, and of all for the heat map.

function seriesOfRank(job, rank) {
  const { pool } = job.data;
  const [parts, whole] = [job.slicesOf(rank), job.view({ rank: rank.id })];
  const steps = parts.map((part) => stepsIn(part, whole.steps));
  const bars = parts.map((part, i) => part && barOfRows(whole.sum("bar-host", [part])?.records() ?? [], steps[i]?.scale_ms ?? null, ""));
  const stacked = (list, by) => {
    const all = [whole.host, ...bars].flatMap((bar) => bar?.[list] ?? []);
    return groupsOf(all, (one) => one[by]).map(([{ [by]: key, name }]) => {
      const share = bars.map((bar) => bar && (bar[list].find((one) => one[by] === key)?.share ?? 0));
      return { [by]: key, name, share, step_ms: share.map((part, i) => (bars[i]?.step_ms ? part * bars[i].step_ms : null)) };
    });
  };
  const gauge = (title, note, kind, name) => ({ title, note, kind, values: parts.map((part) => part?.[name] ?? null) });
  const gauges = [
    gauge("GPU load", parts.some((part) => part?.whole_devices) ? "whole devices" : "mean of its GPUs", "share", "gpu_load"),
    gauge("CPU", "cores", "number", "cores"),
    gauge("Memory", "resident", "bytes", "rss_bytes"),
  ];
  return {
    edges: job.head.edges, whose: whole.whose, unit: whole.steps?.unit ?? null, single_steps: rank.single_steps,
    step_ms: steps.map((one) => one?.mean_ms ?? null),
    steps: steps.map((one) => one?.count ?? null),
    activities: stacked("parts", "activity"),
    phases: stacked("phases", "phase"),
    gauges: gauges.filter(({ values }) => values.some((value) => value !== null)),
  };
}

// One chart has one unit, though the first slices may have been counted in another.
function stepsIn(part, usual) {
  const steps = part && stepsOfParts([part]);
  return steps && steps.unit === usual?.unit ? steps : null;
}

// Ranks that step together have one step time, so what tells a straggler is the work between its waits.
function heatOfRanks(job) {
  const whole = job.view({});
  const cells = job.ranks.map((rank) =>
    job.slicesOf(rank).map((part) => {
      const work = part?.wall_ms ? workOfParts([part], stepsIn(part, whole.steps)) : null;
      return work && { ...work, busy: 1 - work.wait, load: part.gpu_load, smLoad: part.sm_load };
    }));
  const measure = (id, title, kind, name = id) => ({ id, title, kind, values: cells.map((row) => row.map((cell) => cell?.[name] ?? null)) });
  const measures = [
    whole.steps ? measure("own", "Own work a step", "time") : measure("own", "Own work", "share", "busy"),
    measure("compute", "GPU compute a step, traced", "time"),
    measure("sm", "Load of the GPU's multiprocessors", "share", "smLoad"),
    measure("wait", "Waiting for other ranks or the GPU", "share"),
    measure("step", "Step time", "time"),
    measure("data", "Waiting for data", "share"),
    measure("load", "GPU load", "share"),
  ].filter(({ id, values }) => id === "own" || values.some((row) => row.some(Boolean)));
  const isFirst = ({ id }) => id === whole.slowest?.by && id !== "wait";
  return { edges: job.head.edges, ranks: job.head.ranks, measures: measures.sort((a, b) => isFirst(b) - isFirst(a)) };
}

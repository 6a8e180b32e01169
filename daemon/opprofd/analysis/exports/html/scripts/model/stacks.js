// Adding up the stacks of several parts, for each of the threads that own them.

const isTracedMeasure = (name) => name === "operator" || name === "gpu";

function ownersOfParts(pool, parts, measure, joinsRanks) {
  const stored = parts.flatMap(({ stacks }) => stacks.filter(([name]) => name === measure));
  const byThread = ([, owner]) => `${pool[owner].main} ${pool[owner].role} ${pool[owner].thread}`;
  const owners = groupsOf(stored, joinsRanks ? byThread : ([, owner]) => owner).map((same) => {
    const microseconds = new Map();
    for (const [, , nodeSteps, times] of same) {
      let node = 0;
      pool[nodeSteps].forEach((step, row) => microseconds.set((node += step), (microseconds.get(node) ?? 0) + pool[times][row]));
    }
    const owner = pool[same[0][1]];
    const title = [`all ${owner.role === "other" ? "other processes" : `${owner.role}s`}`, owner.thread].filter(Boolean).join(", ");
    const identity = joinsRanks ? { ...owner, title, rank: null, pid: null, host: "" } : owner;
    return { ...identity, nodes: [...microseconds.keys()], ms: [...microseconds.values()].map((time) => time / 1000) };
  });
  return owners.sort((a, b) => b.main - a.main);
}

// Which frames a search finds, and how much time is under them.

const plainQuery = (text) => text.replace(/[\u2066-\u2069]/g, "").replace(/\s+/g, " ").trim().toLowerCase();

// A label that was cut short has … for what is missing.
function containing(wanted) {
  const pieces = wanted.split(/…|\.\.\./);
  return (text) => {
    let at = 0;
    return pieces.every((piece) => (at = text.indexOf(piece, at)) >= 0 && (at += piece.length) >= 0);
  };
}

// train.py:2 does not find train.py:22, nor pretrain.py:2. A folder counts only if a slash was typed.
function placeMatcher(wanted) {
  const [, file, line] = wanted.match(/^(.*?)(?::(\d*))?$/);
  return (frame) => {
    if (!isPython(frame) || (line && frame.line !== Number(line))) return false;
    const path = `/${plainQuery(frame.file)}`;
    const start = file.startsWith("/") ? file : `/${file}`;
    if (line !== undefined) return file ? path.endsWith(start) : Boolean(line);
    return file.includes("/") ? path.includes(start) : path.startsWith(start, path.lastIndexOf("/"));
  };
}

// The tables' names for native code, as the graph has them. See activity_text in breakdown/wording.py.
const asBoxName = (wanted) => wanted.replace(/^(the linux kernel|\(kernel\))$/, "(in kernel)").replace(/^(.+) \(native\)$/, "(in $1)");

// A word finds functions only, or `train` would find all of train.py. A file is found by `train.py`.
function frameMatcher(text) {
  const wanted = asBoxName(plainQuery(text));
  const named = (name) => {
    const has = containing(name);
    return (frame) => has((frame.plain ??= plainQuery(frame.name))) || (frame.kind === "kernel" && has(plainQuery(frameLabel(frame))));
  };
  const ways = [named(wanted), ...(/[.:/<]/.test(wanted) ? [placeMatcher(wanted)] : [])];
  for (const { index } of wanted.matchAll(/ /g)) {
    const [name, place] = [named(wanted.slice(0, index)), placeMatcher(wanted.slice(index + 1).replace(/^\((.*)\)$/, "$1"))];
    ways.push((frame) => name(frame) && place(frame));
  }
  // The boxes of threads and the top one hold everything below them, so only their whole label finds them.
  const isWholeLabel = (label) => label === wanted || (wanted.includes("…") && containing(`\n${wanted}\n`)(`\n${label}\n`));
  return (frame) => (frame.kind === "thread" ? isWholeLabel(plainQuery(frame.name)) : ways.some((way) => way(frame)));
}

const lineMatcher = ([file, line]) => (frame) => frame.file === file && frame.line === line;

// For each prefix, the deepest prefix of it that ends in a match, or 0.
function deepestMatches({ parents, frameAt }, isHit) {
  const deepest = new Int32Array(parents.length);
  for (let at = 1; at < parents.length; at++) deepest[at] = isHit[frameAt[at]] ? at : deepest[parents[at]];
  return deepest;
}

function searchIn(index, matches) {
  const isHit = Uint8Array.from(index.frames, matches);
  const deepest = deepestMatches(index, isHit);

  // In and below a node, counted once where matches nest.
  function timeIn(node) {
    const { frame } = node;
    if (frame.kind === "thread" && matches(frame)) return node;
    const time = { ms: 0, beforeMs: 0, width: 0 };
    if (node.children[0]?.frame.kind === "thread") {
      for (const below of node.children.map(timeIn)) for (const name in time) time[name] += below[name];
      return time;
    }
    for (const { rows: { side, leaves, sums }, at, low, high } of node.parts) {
      for (let row = low; row < high; row++) if (deepest[leaves[row]] >= Math.max(at, 1)) time[side] += sums[row + 1] - sums[row];
    }
    return { ...time, width: time.ms + time.beforeMs };
  }

  const ownerMs = ({ nodes, ms }) => nodes.reduce((sum, node, row) => (deepest[index.order[node]] ? sum + ms[row] : sum), 0);
  return { matches, isHit, timeIn, ownerMs };
}

// The matching node that is reached by always following the most matching time.
function largestMatch(node, search, isMarked) {
  while (node && !isMarked(node.frame)) {
    const times = node.children.map((child) => [search.timeIn(child).width, child]);
    node = times.reduce((best, one) => (one[0] > best[0] ? one : best), [0, null])[1];
  }
  return node;
}

// Owners are drawn together by thread, so that a choice of threads holds for every rank and recording.
const threadKey = ({ main, role, thread }) => (main ? "main" : `${role} ${thread}`);

// The measure and the threads in which a search finds most. `hints` may name `measures` and a `role` to try first.
function locate(view, search, hints) {
  const names = new Set([...(hints.measures ?? []), ...view.measures.map(({ name }) => name)]);
  for (const measure of names) {
    const stacks = view.measures.some(({ name }) => name === measure) && view.stacks(measure);
    const times = [...Map.groupBy(stacks?.owners ?? [], threadKey)].map(([threads, owners]) =>
      ({ threads, ms: owners.reduce((sum, owner) => sum + search.ownerMs(owner), 0), role: owners[0].role }));
    const isHinted = ({ role, threads }) => (hints.role === "trainer" ? threads === "main" : role === hints.role);
    const [best] = times.filter(({ ms }) => ms > 0).sort((a, b) => isHinted(b) - isHinted(a) || b.ms - a.ms);
    if (best) return { measure, threads: best.threads };
  }
  return null;
}

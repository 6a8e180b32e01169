// The tree that the flame graph draws. A node's children are made when they are first asked for, so a new
// selection costs only what is seen of it. Nothing recurses, since a stack can be thousands of frames deep.

function shortHash(text) {
  let hash = 0x811c9dc5; // FNV-1a
  for (let i = 0; i < text.length; i++) hash = Math.imul(hash ^ text.charCodeAt(i), 0x01000193);
  return hash >>> 0;
}

// `id` stands for it in a link, and stays the same when new data numbers the frames anew.
function boxFrame(name, kind, file = "", line = 0, identity = name) {
  const hash = shortHash(`${identity}\n${kind}\n${file}\n${line}`);
  return { name, kind, file, line, id: hash.toString(36), shade: hash % 4 };
}

const isPython = ({ kind, file }) => Boolean(file) && (kind === "user" || kind === "library");
const frameLabel = (frame) => (frame.kind === "kernel" && knownKernels.get(frame.name)) || frame.name;
const prefixIndexes = new WeakMap();

// The run's prefixes in depth-first order, in which all that is below prefix `at` lies before `ends[at]`.
function prefixIndex(tree) {
  if (prefixIndexes.has(tree)) return prefixIndexes.get(tree);
  const { parentsBack, nodeFrames } = tree;
  const count = nodeFrames.length;
  const [sizes, order, free, ends, parents, frameAt] = Array.from({ length: 6 }, () => new Int32Array(count));
  sizes.fill(1);
  for (let node = count - 1; node > 0; node--) sizes[node - parentsBack[node]] += sizes[node];
  [free[0], ends[0]] = [1, count];
  for (let node = 1; node < count; node++) {
    const parent = node - parentsBack[node];
    const at = (order[node] = free[parent]);
    ends[at] = free[parent] = at + sizes[node];
    free[node] = at + 1;
    parents[at] = order[parent];
    frameAt[at] = nodeFrames[node];
  }
  const frames = tree.frames.map(([name, file, line]) => boxFrame(name, tree.files[file][1], tree.files[file][0], line));
  return prefixIndexes.set(tree, { frames, order, ends, parents, frameAt }).get(tree);
}

// One owner's stacks in the index's order, with running sums, so that any prefix has a run of rows.
function ownerRows(index, { nodes, ms }, side, scale) {
  const count = nodes.length;
  const keys = new Float64Array(count);
  for (let row = 0; row < count; row++) keys[row] = index.order[nodes[row]] * count + row;
  keys.sort();
  const [leaves, sums] = [new Int32Array(count), new Float64Array(count + 1)];
  for (let i = 0; i < count; i++) {
    const row = keys[i] % count;
    leaves[i] = index.order[nodes[row]];
    sums[i + 1] = sums[i] + ms[row] * scale;
  }
  return { side, leaves, sums };
}

function firstRowFrom(leaves, at, low, high) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (leaves[middle] < at) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A node is made of parts, each the rows `low` to `high` of one owner, which share the prefix `at`.
// Its time is `ms`, and in a comparison `beforeMs` too. It is as wide as both, so what has gone has a width.
class CallNode {
  ms = 0;
  beforeMs = 0;
  parts = [];
  #children = null;

  constructor(shape, frame, parent) {
    this.shape = shape;
    this.frame = frame;
    this.parent = parent;
  }

  get width() {
    return this.ms + this.beforeMs;
  }

  get selfMs() {
    const rest = this.children.reduce((ms, child) => ms - child.ms, this.ms);
    return rest > this.ms * 1e-9 ? rest : 0;
  }

  add(rows, at, low, high) {
    this.parts.push({ rows, at, low, high });
    this[rows.side] += rows.sums[high] - rows.sums[low];
  }

  // The widest first. A frame that folds is left out, unless it ends its stack.
  get children() {
    if (this.#children) return this.#children;
    const { index: { ends, frameAt }, drawnAs, folds } = this.shape;
    const found = new Map();
    const childFor = (frame) => found.get(frame) ?? found.set(frame, new CallNode(this.shape, frame, this)).get(frame);
    for (const pending = [...this.parts]; pending.length; ) {
      const { rows, at, low, high, isFolded } = pending.pop();
      let from = firstRowFrom(rows.leaves, at + 1, low, high);
      if (isFolded && from > low) childFor(drawnAs[frameAt[at]]).add(rows, at, low, from);
      for (let below = at + 1; from < high; below = ends[below]) {
        if (rows.leaves[from] >= ends[below]) continue;
        const to = firstRowFrom(rows.leaves, ends[below], from, high);
        const frame = drawnAs[frameAt[below]];
        if (folds(frame)) pending.push({ rows, at: below, low: from, high: to, isFolded: true });
        else childFor(frame).add(rows, below, from, to);
        from = to;
      }
    }
    return this.adopt([...found.values()]);
  }

  adopt(children) {
    return (this.#children = children.filter(({ width }) => width > 0).sort((a, b) => b.width - a.width));
  }
}

// `groups` are [{frame, rows: [ownerRows]}]. If there are several, each has a box.
function callTree(shape, rootFrame, groups) {
  const filled = (node, some) => {
    for (const { rows } of some) for (const own of rows) node.add(own, 0, 0, own.leaves.length);
    return node;
  };
  const root = filled(new CallNode(shape, rootFrame, null), groups);
  if (groups.length > 1) root.adopt(groups.map((group) => filled(new CallNode(shape, group.frame, root), [group])));
  return root;
}

function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

const idsTo = (node) => pathTo(node).slice(1).map(({ frame }) => frame.id);

// The node with these frames above it, as far as this tree has them. Libraries and threads may have come between.
function nodeAlong(root, ids) {
  return ids.reduce((node, id) => {
    const pending = [...node.children];
    for (const below of pending) {
      if (below.frame.id === id) return below;
      if (below.frame.kind === "library" || below.frame.kind === "thread") for (const child of below.children) pending.push(child);
    }
    return node;
  }, root);
}

// For two recordings: a file that only the first has is drawn as the file of the second whose path ends most like it.
function counterpartFiles(index, allRows) {
  const [before, after] = ["beforeMs", "ms"].map((side) => {
    const [files, seen] = [new Set(), new Uint8Array(index.parents.length)];
    for (const { leaves } of allRows.filter((rows) => rows.side === side)) {
      for (let at of leaves) for (; at && !seen[at]; seen[at] = 1, at = index.parents[at]) files.add(index.frames[index.frameAt[at]].file);
    }
    return files;
  });
  const unmatched = new Set([...before].filter((file) => !after.has(file)));
  const taken = new Set(before);
  const pairs = new Map();
  for (let parts = Math.max(0, ...[...unmatched].map((file) => file.split("/").length)); parts > 0; parts--) {
    const candidates = Map.groupBy([...after].filter((file) => !taken.has(file)), (file) => pathEnd(file, parts));
    for (const [end, files] of Map.groupBy(unmatched, (file) => pathEnd(file, parts))) {
      if (files.length > 1 || candidates.get(end)?.length !== 1) continue;
      pairs.set(files[0], candidates.get(end)[0]);
      unmatched.delete(files[0]);
      taken.add(candidates.get(end)[0]);
    }
  }
  return pairs;
}

// The frame that each of the index's frames is drawn as.
function drawnFrames({ frames }, counterparts, mergesLines) {
  if (!counterparts.size && !mergesLines) return frames;
  const made = new Map();
  return frames.map(({ name, kind, file, line }) => {
    const same = [name, kind, counterparts.get(file) ?? file, mergesLines ? 0 : line];
    const key = same.join("\n");
    return made.get(key) ?? made.set(key, boxFrame(...same)).get(key);
  });
}

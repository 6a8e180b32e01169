// The tree that the flame graph draws, built from the report's tree of stack prefixes.
// Nothing here recurses, since a stack can be thousands of frames deep.

function readFrames({ frames, files }) {
  return frames.map(([name, fileIndex, line]) => {
    const [file, kind] = files[fileIndex];
    const python = line > 0 || (file && (kind === "user" || kind === "library"));
    const where = python ? `${file}:${line}` : "";
    return { name, kind, where, label: python ? `${name}  ${baseName(where)}` : name };
  });
}

const plainFrame = (name) => ({ name, kind: "group", where: "", label: name });
const treeNode = (frame, parent) => ({ frame, parent, children: null, self: 0, total: 0, sorted: null });

// With `folding`, a run of library frames shrinks to its last one; and to none if the user's code, or an
// operator, comes next.
function buildTree(flame, frames, owners, rootName, folding) {
  const root = treeNode(plainFrame(rootName), null);
  const nodes = [root];
  const parentOf = (prefix) => prefix - flame.parentsBack[prefix];
  const frameOf = (prefix) => frames[flame.nodeFrames[prefix]];

  function childOf(parent, frame) {
    let child = (parent.children ??= new Map()).get(frame);
    if (!child) {
      parent.children.set(frame, (child = treeNode(frame, parent)));
      nodes.push(child);
    }
    return child;
  }

  const placed = new Array(flame.nodeFrames.length);
  const placedFor = new Int32Array(flame.nodeFrames.length).fill(-1);
  owners.forEach((owner, turn) => {
    placed[0] = owners.length > 1 ? childOf(root, plainFrame(owner.title)) : root;
    placedFor[0] = turn;
    owner.nodes.forEach((leaf, row) => {
      const pending = [];
      for (let prefix = leaf; placedFor[prefix] !== turn; prefix = parentOf(prefix)) pending.push(prefix);
      for (const prefix of pending.reverse()) {
        const [above, frame] = [placed[parentOf(prefix)], frameOf(prefix)];
        placed[prefix] = folding && frame.kind === "library" ? above : childOf(above, frame);
        placedFor[prefix] = turn;
      }
      const folded = folding && frameOf(leaf).kind === "library";
      (folded ? childOf(placed[leaf], frameOf(leaf)) : placed[leaf]).self += owner.ms[row];
    });
  });

  for (let i = nodes.length - 1; i >= 0; i--) {
    const node = nodes[i];
    node.total += node.self;
    if (node.parent) node.parent.total += node.total;
  }
  return root;
}

const largestFirst = (node) => (node.sorted ??= [...(node.children?.values() ?? [])].sort((a, b) => b.total - a.total));

// The time under matching frames, counted once where they nest.
function matchingTime(root, matches) {
  let ms = 0;
  for (const pending = [root]; pending.length; ) {
    const node = pending.pop();
    if (matches(node.frame)) ms += node.total;
    else for (const child of node.children?.values() ?? []) pending.push(child);
  }
  return ms;
}

// The tree that the flame graph draws, built from the report's tree of stack prefixes.
// Nothing here recurses, since a stack can be thousands of frames deep.

// Neighbours of one colour are told apart by a shade that follows from the name.
const shadeOf = (name) => 1 - 0.08 * ([...name].reduce((hash, c) => (hash * 31 + c.codePointAt(0)) % 1009, 0) % 4);

function readFrames({ frames, files }) {
  return frames.map(([name, fileIndex, line]) => {
    const [file, kind] = files[fileIndex];
    const python = file && (kind === "user" || kind === "library");
    const where = python ? `${file}:${line}` : "";
    return { name, kind, where, shade: shadeOf(name), label: python ? `${name}  ${baseName(where)}` : name };
  });
}

const plainFrame = (name) => ({ name, kind: "group", where: "", shade: 1, label: name });
const treeNode = (frame, parent) => ({ frame, parent, children: null, self: 0, total: 0, sorted: null });

// A frame for which `folds` is true is left out, unless it ends its stack.
function buildTree(flame, frames, owners, rootName, folds) {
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
    placed[0] = owners.length > 1 ? childOf(root, (owner.frame ??= plainFrame(owner.title))) : root;
    placedFor[0] = turn;
    owner.nodes.forEach((leaf, row) => {
      const pending = [];
      for (let prefix = leaf; placedFor[prefix] !== turn; prefix = parentOf(prefix)) pending.push(prefix);
      for (const prefix of pending.reverse()) {
        const [above, frame] = [placed[parentOf(prefix)], frameOf(prefix)];
        placed[prefix] = folds(frame) ? above : childOf(above, frame);
        placedFor[prefix] = turn;
      }
      (folds(frameOf(leaf)) ? childOf(placed[leaf], frameOf(leaf)) : placed[leaf]).self += owner.ms[row];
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

function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

// The node of another tree that has the same frames above it, as far as that tree has them.
const counterpart = (node, root) => pathTo(node).reduce((found, { frame }) => found.children?.get(frame) ?? found, root);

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

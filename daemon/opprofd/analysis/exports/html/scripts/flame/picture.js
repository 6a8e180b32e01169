// The flame graph's boxes, on a canvas. Only those wide enough to see are laid out.

const PICTURE = {
  rowHeight: matchMedia("(pointer: coarse)").matches ? 26 : 20, maxRows: 200, minWidth: 1,
  minLabelWidth: 36, fewestLetters: 6, lettersForBothEnds: 14,
};
const FRAME_KINDS = { user: "your code", library: "libraries", operator: "operators", wait: "waits", kernel: "GPU kernels" };
// A change takes the first of these that it reaches, as a share of the larger side.
const CHANGE_LEVELS = [[0.5, 3], [0.2, 2], [0.05, 1]];

function changeColour({ ms, beforeMs }) {
  const level = CHANGE_LEVELS.find(([least]) => Math.abs(ms - beforeMs) >= least * Math.max(ms, beforeMs));
  return level ? `${ms > beforeMs ? "more" : "less"}-${level[1]}` : "group";
}

const changeText = ({ ms, beforeMs }) => figureText(ms - beforeMs, { kind: "time", signed: true });

// Rows of boxes, by depth below `top`.
function layOut(top, width) {
  const scale = width / top.width;
  const rows = [];
  for (let row = top.width ? [{ node: top, x: 0, width }] : []; row.length && rows.length < PICTURE.maxRows; ) {
    rows.push(row);
    const below = [];
    for (let { node, x } of row) {
      for (const child of node.children) {
        if (child.width * scale < PICTURE.minWidth) break;
        below.push({ node: child, x, width: child.width * scale });
        x += child.width * scale;
      }
    }
    row = below;
  }
  return rows;
}

// Where a node below `top` lies, even if it is too thin to have been laid out.
function boxOf(node, top, width) {
  let [start, depth] = [0, 0];
  for (let one = node; one !== top; one = one.parent, depth++) {
    if (!one.parent) return null;
    for (const sibling of one.parent.children) {
      if (sibling === one) break;
      start += sibling.width;
    }
  }
  return { x: (start * width) / top.width, width: (node.width * width) / top.width, depth };
}

// An operator loses its namespace first. With few letters, the start says more than both ends do.
function cutLabel({ kind }, name, letters) {
  const rest = kind === "operator" ? name.replace(/^\w+::/, "…") : name;
  if (rest.length <= letters || letters >= PICTURE.lettersForBothEnds) return cutTo(rest, letters);
  return `${[...rest].slice(0, letters - 1).join("")}…`;
}

// The name gives way to the place, as long as some of it can be read. Returns the two.
function boxLabel(frame, room, measure) {
  const name = frameLabel(frame);
  const place = isPython(frame) ? placeText(frame) : "";
  const nameWidth = measure(name);
  const letters = (width) => Math.floor((name.length * width) / nameWidth);
  const beside = place ? room - measure(`  ${place}`) : -1;
  const hasPlace = beside >= nameWidth || letters(beside) >= PICTURE.fewestLetters;
  const width = hasPlace ? beside : room;
  return [width >= nameWidth ? name : cutLabel(frame, name, Math.max(letters(width) - 1, 2)), hasPlace ? place : ""];
}

function stripes(pen, colour) {
  const tile = Object.assign(document.createElement("canvas"), { width: 8, height: 8 }).getContext("2d");
  tile.strokeStyle = colour;
  tile.stroke(new Path2D("M0 8L8 0"));
  return pen.createPattern(tile.canvas, "repeat");
}

// `isMarked` is null unless something is searched for.
function paintBoxes(canvas, rows, width, { isMarked, isDiff }) {
  const { rowHeight } = PICTURE;
  const height = rows.length * rowHeight;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const style = getComputedStyle(canvas);
  const colours = {};
  const colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name === "thread" ? "group" : name}`));
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: `12px ${style.fontFamily}`, textBaseline: "middle", direction: "ltr", lineWidth: 2 });
  const measure = (text) => pen.measureText(text).width;
  const gone = isDiff && stripes(pen, colour("card"));

  function paintLabel({ node, x, width }, y, ink) {
    const middle = y + rowHeight / 2;
    const alpha = pen.globalAlpha;
    pen.fillStyle = colour(ink);
    let room = width - 10;
    const change = isDiff && (!node.ms ? "gone" : !node.beforeMs ? "new" : changeText(node));
    if (change && room > 2 * measure(change) + 40) {
      pen.fillText(change, x + width - 6 - measure(change), middle);
      room -= measure(change) + 10;
    }
    const [name, place] = boxLabel(node.frame, room, measure);
    const nameRoom = place ? room - measure(`  ${place}`) : room;
    pen.fillText(isolatedText(name), x + 5, middle, nameRoom);
    pen.globalAlpha = alpha * 0.8;
    if (place) pen.fillText(isolatedText(place), x + 5 + Math.min(measure(name), nameRoom) + measure("  "), middle);
  }

  rows.forEach((row, depth) => {
    const y = depth * rowHeight;
    for (const box of row) {
      const { node, x, width } = box;
      const isHit = isMarked?.(node.frame);
      const isDimmed = isMarked && !isHit;
      const rectangle = [x, y, width > 2 ? width - 1 : width, rowHeight - 1];
      // Neighbours of one colour are told apart by their shades.
      pen.globalAlpha = isDimmed ? 0.45 : isHit || isDiff ? 1 : 1 - 0.08 * node.frame.shade;
      pen.fillStyle = colour(isDiff ? changeColour(node) : isHit ? "match" : node.frame.kind);
      pen.fillRect(...rectangle);
      if (isDiff && !node.ms) {
        pen.fillStyle = gone;
        pen.fillRect(...rectangle);
      }
      if (isDiff && isHit) {
        pen.strokeStyle = colour("ink");
        pen.strokeRect(x + 1, y + 1, Math.max(width - 3, 0), rowHeight - 3);
      }
      pen.globalAlpha = isDimmed ? 0.7 : 1;
      if (width >= PICTURE.minLabelWidth) paintLabel(box, y, isHit && !isDiff ? "match-ink" : "ink");
    }
  });
}

// The part of the flame graph that is pointed at, tapped and walked with the keys.
//
// To a screen reader it is a tree, of which only the current box is an element.

function flameSurface({ describe, zoom }) {
  let top, look, current, touch;
  let rows = [];
  let [currentIds, moves, drawnWidth] = [null, 0, 0];

  const canvas = el("canvas", { "aria-hidden": true });
  const viewport = el("div",
    { class: "viewport", role: "tree", tabindex: 0, "aria-label": "Flame graph", "aria-describedby": "flame-keys", onkeydown }, canvas);
  const readout = el("div", { id: "readout" });
  let cursor = el("div");

  function draw() {
    drawnWidth = viewport.clientWidth;
    if (!drawnWidth || !top) return;
    rows = layOut(top, drawnWidth);
    paintBoxes(canvas, rows, drawnWidth, look);
    placeCursor();
  }

  function placeCursor() {
    const box = current && boxOf(current, top, drawnWidth);
    cursor.hidden = !box;
    readout.replaceChildren(...(box ? describe(current) : []));
    if (!box) return viewport.removeAttribute("aria-activedescendant");
    const siblings = current === top ? [top] : current.parent.children;
    const style = { left: `${Math.min(box.x, drawnWidth - 4)}px`, width: `${Math.max(box.width, 4)}px`,
      top: `${box.depth * PICTURE.rowHeight}px`, height: `${PICTURE.rowHeight}px` };
    fill(cursor, { style, "aria-level": box.depth + 1, "aria-posinset": siblings.indexOf(current) + 1, "aria-setsize": siblings.length }, []);
    cursor.ariaLabel = [...readout.children].map((line) => line.textContent).join(", ");
    viewport.setAttribute("aria-activedescendant", cursor.id);
  }

  // A screen reader speaks when the id changes, so each move makes a new element, and new figures do not.
  function moveTo(node, { scrolls = true } = {}) {
    [current, currentIds] = [node, node && idsTo(node)];
    cursor.remove();
    viewport.append((cursor = el("div", { id: `flame-box-${++moves}`, class: "current-box", role: "treeitem", "aria-selected": true })));
    placeCursor();
    if (node && scrolls) cursor.scrollIntoView({ block: "nearest" });
  }

  // Its sibling, however thin, or else the next box that is seen in its row.
  function beside(node, step) {
    const row = rows.find((boxes) => boxes.some((box) => box.node === node))?.map((box) => box.node) ?? [];
    return node === top ? null : node.parent.children[node.parent.children.indexOf(node) + step] ?? row[row.indexOf(node) + step];
  }

  function goUpFrom(node) {
    const ids = idsTo(node.parent ?? node);
    if (node === top && top.parent) zoom(top.parent);
    moveTo(nodeAlong(pathTo(top)[0], ids));
  }

  function onkeydown(event) {
    const node = current ?? top;
    const actions = {
      ArrowDown: () => moveTo(node.children[0] ?? node),
      ArrowUp: () => goUpFrom(node),
      ArrowLeft: () => moveTo(beside(node, -1) ?? node),
      ArrowRight: () => moveTo(beside(node, 1) ?? node),
      Home: () => moveTo(top),
      Enter: () => zoom(node),
      " ": () => zoom(node),
      Backspace: () => zoom(top.parent ?? top),
    };
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  const nodeAt = ({ clientX, clientY }) => {
    const { left, top: y } = canvas.getBoundingClientRect();
    return rows[Math.floor((clientY - y) / PICTURE.rowHeight)]?.find(({ x, width }) => clientX - left >= x && clientX - left < x + width)?.node;
  };

  canvas.addEventListener("pointerdown", (event) => (touch = event.pointerType !== "mouse"));
  canvas.addEventListener("pointermove", (event) => {
    const node = event.pointerType === "mouse" && nodeAt(event);
    canvas.style.cursor = node ? "pointer" : "";
    if (node) tooltip.show(event, ...describe(node));
    else tooltip.hide();
  });
  canvas.addEventListener("pointerleave", () => tooltip.hide());
  // A finger cannot hover, so its first tap tells what the box is.
  canvas.addEventListener("click", (event) => {
    const node = nodeAt(event);
    const zooms = node && (!touch || node === current);
    tooltip.hide();
    moveTo(node, { scrolls: false });
    if (zooms) zoom(node === top ? top.parent ?? top : node);
  });
  viewport.addEventListener("focus", () => !current && viewport.matches(":focus-visible") && moveTo(top));
  addEventListener("themechange", draw);
  new ResizeObserver(() => drawnWidth !== viewport.clientWidth && requestAnimationFrame(draw)).observe(viewport);

  // `look` is as paintBoxes takes it.
  function show(node, nextLook) {
    if (top?.frame.id !== node.frame.id) viewport.scrollTop = 0;
    [top, look] = [node, nextLook];
    const same = currentIds && nodeAlong(pathTo(top)[0], currentIds);
    current = same && (pathTo(same).includes(top) ? same : top);
    draw();
  }

  function focusOn(node) {
    moveTo(node);
    viewport.focus({ preventScroll: true });
  }

  return Object.assign(el("div", { class: "surface" }, viewport, readout), { show, focusOn });
}

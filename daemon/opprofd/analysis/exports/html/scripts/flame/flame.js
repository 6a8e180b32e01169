// The flame graph, on a canvas. Only boxes wide enough to see are laid out, so its size costs little.

const FLAME = { rowHeight: 20, maxRows: 200, minWidth: 0.6, minLabelWidth: 28, crumbs: 5 };
const MEASURE_NAMES = { wall: "Wall", cpu: "CPU", operator: "Operators", gpu: "GPU" };
const FRAME_KINDS = { user: "your code", library: "libraries", operator: "operators", wait: "waits", kernel: "GPU kernels" };

function flameGraph(flame, weight) {
  const frames = readFrames(flame);
  let measure = flame.measures.find(({ name }) => name === weight);
  let root, focus, hits;
  let rows = []; // of boxes, by depth below the focus

  const canvas = el("canvas", { role: "img", "aria-label": "Flame graph" });
  const viewport = el("div", { class: "viewport" }, canvas);
  const crumbs = el("nav", { id: "crumbs", "aria-label": "Zoomed into" });
  const found = el("output", { id: "found" });
  const search = el("input", { id: "search", type: "search", placeholder: "Search frames", oninput: find });
  const scope = el("select", { id: "scope", "aria-label": "Threads", onchange: rebuild });
  const folding = el("input", { id: "folding", type: "checkbox", onchange: rebuild });
  folding.checked = frames.some(({ kind }) => kind === "user");
  const tabs = flame.measures.map((one) =>
    el("button", { "data-measure": one.name, title: one.title, onclick: () => show(one) }, MEASURE_NAMES[one.name]));

  function show(next) {
    measure = next;
    tabs.forEach((tab) => tab.setAttribute("aria-pressed", tab.dataset.measure === measure.name));
    const { owners } = measure;
    const mains = owners.filter(({ main }) => main).length;
    const choices = [
      ...(mains > 1 && mains < owners.length ? [["main", "Training threads"]] : []),
      ...(owners.length > 1 ? [["all", "Everything"]] : []),
      ...owners.map(({ title }, index) => [index, title]),
    ];
    scope.replaceChildren();
    for (const [value, title] of choices) scope.append(el("option", { value }, title));
    if (mains === 1) scope.value = 0;
    scope.hidden = owners.length === 1;
    focus = null;
    rebuild();
  }

  // What is searched for is never folded away, or its time would come out too small.
  function rebuild() {
    const chosen = (owner, i) => ["all", String(i)].includes(scope.value) || (scope.value === "main" && owner.main);
    const folds = (frame) => folding.checked && frame.kind === "library" && !hits?.has(frame);
    root = buildTree(flame, frames, measure.owners.filter(chosen), measure.title, folds);
    zoom(focus ? counterpart(focus, root) : root);
  }

  function find() {
    const wanted = search.value.trim().toLowerCase();
    const wholeLine = /:\d+$/.test(wanted); // so that train.py:2 does not find train.py:22
    const isHit = ({ name, where }) => `${name} ${where}`.toLowerCase()[wholeLine ? "endsWith" : "includes"](wanted);
    const before = hits;
    hits = wanted ? new Set(frames.filter(isHit)) : null;
    const unfolds = (frame) => frame.kind === "library" && !before?.has(frame) !== !hits?.has(frame);
    if (folding.checked && frames.some(unfolds)) rebuild();
    else zoom(focus);
  }

  function zoom(node) {
    focus = node;
    const path = pathTo(node);
    const crumb = (one) => el("button", { title: one.frame.where, onclick: () => zoom(one) }, one.frame.name);
    const shown = path.length > FLAME.crumbs + 1 ? [root, null, ...path.slice(-FLAME.crumbs)] : path;
    crumbs.replaceChildren(
      ...shown.map((one) => (one ? crumb(one) : el("span", {}, "…"))),
      el("b", {}, FORMAT.time(node.total)),
    );
    const ms = hits ? matchingTime(focus, (frame) => hits.has(frame)) : 0;
    found.textContent = !hits ? "" : ms ? `${FORMAT.time(ms)} match, ${FORMAT.share(ms / focus.total)}` : "No match";
    viewport.scrollTop = 0;
    draw();
  }

  function layOut(width) {
    const scale = width / focus.total;
    rows = [];
    for (let row = [{ node: focus, x: 0, width }]; row.length && rows.length < FLAME.maxRows; ) {
      rows.push(row);
      const below = [];
      for (let { node, x } of row) {
        for (const child of largestFirst(node)) {
          if (child.total * scale < FLAME.minWidth) break;
          below.push({ node: child, x, width: child.total * scale });
          x += child.total * scale;
        }
      }
      row = below;
    }
  }

  function draw() {
    const width = viewport.clientWidth;
    if (!width) return;
    layOut(width);
    const height = rows.length * FLAME.rowHeight;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const style = getComputedStyle(canvas);
    const colours = {};
    for (const name of ["group", "match", "ink", "match-ink", ...Object.keys(FRAME_KINDS)]) {
      colours[name] = style.getPropertyValue(`--${name}`);
    }
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${style.fontFamily}`;
    pen.textBaseline = "middle";
    rows.forEach((row, depth) => row.forEach((box) => drawBox(pen, colours, box, depth * FLAME.rowHeight)));
  }

  function drawBox(pen, colours, { node, x, width }, y) {
    const hit = hits?.has(node.frame);
    pen.globalAlpha = hit ? 1 : hits ? 0.45 : node.frame.shade;
    pen.fillStyle = colours[hit ? "match" : node.frame.kind];
    pen.fillRect(x, y, width > 2 ? width - 1 : width, FLAME.rowHeight - 1);
    if (width < FLAME.minLabelWidth) return;
    pen.globalAlpha = hits && !hit ? 0.6 : 1;
    let { label } = node.frame;
    const room = (width - 10) / pen.measureText(label).width;
    if (room < 1) label = `${label.slice(0, Math.max(0, label.length * room - 1.5))}…`;
    pen.fillStyle = colours[hit ? "match-ink" : "ink"];
    pen.fillText(label, x + 5, y + FLAME.rowHeight / 2, width - 8);
  }

  const nodeAt = ({ offsetX, offsetY }) =>
    rows[Math.floor(offsetY / FLAME.rowHeight)]?.find(({ x, width }) => offsetX >= x && offsetX < x + width)?.node;

  canvas.addEventListener("mousemove", (event) => {
    const node = nodeAt(event);
    canvas.style.cursor = node ? "pointer" : "";
    if (!node) return tooltip.hide();
    const share = FORMAT.share(node.total / root.total);
    tooltip.show(
      event,
      el("b", {}, node.frame.name),
      node.frame.where && el("div", { class: "faint" }, node.frame.where),
      el("div", {}, `${FORMAT.time(node.total)}, ${share} of ${measure.title}; self ${FORMAT.time(node.self)}`),
    );
  });
  canvas.addEventListener("mouseleave", () => tooltip.hide());
  canvas.addEventListener("click", (event) => {
    const node = nodeAt(event);
    tooltip.hide();
    if (node) zoom(node === focus ? node.parent ?? root : node);
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") zoom(root);
    if (event.key === "/" && !event.target.matches("input")) event.preventDefault(), search.focus();
  });
  addEventListener("themechange", draw);
  let drawnWidth = 0;
  new ResizeObserver(() => {
    if (drawnWidth !== viewport.clientWidth) requestAnimationFrame(draw);
    drawnWidth = viewport.clientWidth;
  }).observe(viewport);

  show(measure);
  const kinds = Object.entries(FRAME_KINDS).filter(([kind]) => frames.some((frame) => frame.kind === kind));
  const node = el("div", {},
    el("div", { class: "controls" },
      el("div", { class: "tabs" }, tabs), scope, el("label", {}, folding, "Fold libraries"), found, search),
    crumbs,
    viewport,
    el("p", { class: "legend" },
      kinds.map(([kind, name]) => el("span", {}, el("i", { class: kind }), name)),
      el("span", { class: "hint" }, "Click a frame to zoom in, the top one to go up; Esc resets, / searches.")));

  // Searches for `text` in the first of these measures that the report has.
  function reveal(text, measureNames) {
    search.value = text;
    find();
    show(measureNames.map((name) => flame.measures.find((one) => one.name === name)).find(Boolean) ?? measure);
    node.closest("section").scrollIntoView();
  }
  return Object.assign(node, { reveal });
}

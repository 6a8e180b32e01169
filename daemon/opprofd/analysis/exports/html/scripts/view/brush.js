// Pointing at a time or a rank, and choosing a range, by mouse, finger or keyboard.
// Its state is times and ids, so new data does not disturb a drag.

const LEAST_DRAG_PX = 5;

const brush = {
  overlay: el("div", { id: "overlay" }),
  rowCursor: el("div", { class: "row-cursor", hidden: "" }),
  cursor: null, // { ms, rankId }; rankId only on the heat map
  drag: null, // { ms, x, hasMoved }
  anchor: null, // where Shift and the arrows began

  update(scope, heat, describe) {
    if (scope.job.id !== this.scope?.job.id) this.cursor = this.drag = this.anchor = null;
    Object.assign(this, { scope, heat, describe });
    this.draw();
  },

  sliceAt(ms) {
    const { edges } = this.scope.job;
    return Math.min(Math.max(edges.findLastIndex((edge) => edge <= ms), 0), edges.length - 2);
  },

  // The whole slices between two times.
  between(...times) {
    const [first, last] = times.map((ms) => this.sliceAt(ms)).sort((a, b) => a - b);
    return [this.scope.job.edges[first], this.scope.job.edges[last + 1]];
  },

  rankIndex() {
    const index = this.heat ? this.scope.job.ranks.findIndex(({ id }) => id === this.cursor?.rankId) : -1;
    return index < 0 ? null : index;
  },

  draw() {
    const { job, view, pinned } = this.scope;
    const range = this.drag?.hasMoved ? this.between(this.drag.ms, this.cursor.ms) : !view.isWhole && [view.since, view.until];
    const band = (name, [from, to], label) =>
      el("div", { class: name, "data-key": name, style: placed(job, from, to) }, label && el("b", { class: `side ${label}` }, label));
    patch(this.overlay,
      range && !pinned && [band("veil", [job.start, range[0]]), band("veil", [range[1], job.end])],
      pinned && band("band A", [pinned.since, pinned.until], "A"),
      range && band("band B", range, pinned && "B"),
      this.isShown && this.cursor && band("cursor", this.between(this.cursor.ms, this.cursor.ms)));
    const rank = this.isShown ? this.rankIndex() : null;
    this.rowCursor.hidden = rank === null;
    if (rank === null) return;
    const { rows, perRow } = this.heat;
    Object.assign(this.rowCursor.style, { top: `${(100 * Math.floor(rank / perRow)) / rows}%`, height: `${100 / rows}%` });
  },

  // Shows the figures under the cursor, and returns them as a sentence.
  tell(at) {
    const when = this.scope.clock.span(...this.between(this.drag?.ms ?? this.cursor.ms, this.cursor.ms));
    const [whose, facts] = this.drag?.hasMoved ? ["", []] : this.describe({ slice: this.sliceAt(this.cursor.ms), rank: this.rankIndex() });
    this.isShown = true;
    this.draw();
    tooltip.show(at, el("b", {}, dotted(whose, when)),
      el("dl", { class: "readings" }, facts.map(([name, value, part]) => [el("dt", {}, part && swatch(part), name), el("dd", {}, value)])));
    return [dotted(whose, when), ...facts.map(([name, value]) => `${name} ${value}`)].join(", ");
  },

  leave() {
    this.isShown = false;
    tooltip.hide();
    this.draw();
  },

  pointAt({ clientX, clientY }) {
    const { job } = this.scope;
    const { left, width } = this.overlay.getBoundingClientRect();
    const ms = job.start + ((clientX - left) / width) * (job.end - job.start);
    const map = this.heat && this.rowCursor.parentNode.getBoundingClientRect();
    const row = map ? Math.floor(((clientY - map.top) / map.height) * this.heat.rows) : -1;
    const isOnMap = row >= 0 && row < this.heat.rows;
    this.cursor = { ms, rankId: isOnMap ? job.ranks[this.heat.worst(row, this.sliceAt(ms))].id : null };
  },

  // With `isSecond`, the range that was chosen before becomes what the new one is compared with.
  choose(range, isSecond, options) {
    const { view, pinned } = this.scope;
    store.set(isSecond && !view.isWhole && !pinned ? { range, baseline: [view.since, view.until] } : { range }, options);
  },

  chooseRank() {
    const { rankId } = this.cursor;
    store.set({ rank: rankId === this.scope.rank ? null : rankId });
  },

  pointerHandlers: {
    onpointerdown(event) {
      if (event.button || event.target.closest("button, select")) return;
      brush.pointAt(event);
      brush.drag = { ms: brush.cursor.ms, x: event.clientX, hasMoved: false };
      brush.anchor = null;
      event.currentTarget.setPointerCapture(event.pointerId);
      (event.target.closest("[tabindex]") ?? event.currentTarget.querySelector("[tabindex]")).focus({ preventScroll: true });
    },
    onmousedown: (event) => brush.drag && event.preventDefault(), // or it would select text and move the focus
    onpointermove(event) {
      if (!brush.drag && event.target.closest("#heat figcaption")) return brush.leave();
      brush.pointAt(event);
      if (brush.drag) brush.drag.hasMoved ||= Math.abs(event.clientX - brush.drag.x) >= LEAST_DRAG_PX;
      brush.tell(event);
    },
    onpointerup(event) {
      const { drag } = brush;
      brush.drag = null;
      if (!drag) return;
      brush.pointAt(event);
      if (drag.hasMoved) return brush.choose(brush.between(drag.ms, brush.cursor.ms), event.shiftKey), brush.leave();
      if (brush.cursor.rankId !== null) brush.chooseRank();
      brush.tell(event);
    },
    onpointercancel: () => ((brush.drag = null), brush.leave()),
    onpointerleave: (event) => event.pointerType !== "touch" && brush.leave(),
  },

  keyHandlers: (label) => ({
    tabindex: 0, role: "application", "aria-label": label,
    onfocus: ({ currentTarget: node }) => !brush.drag && node.matches(":focus-visible") && requestAnimationFrame(() => brush.moveBy(node, 0, 0)),
    onblur: () => ((brush.anchor = null), brush.leave()),
    onkeydown: (event) => brush.press(event),
  }),

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return; // Alt and Left is Back
    const node = event.currentTarget;
    const isOnMap = node.contains(this.rowCursor);
    const slices = this.scope.job.edges.length - 1;
    const leap = Math.ceil((isOnMap ? this.scope.job.ranks.length : slices) / 16);
    const moves = {
      ArrowLeft: [-1, 0], ArrowRight: [1, 0], Home: [-slices, 0], End: [slices, 0],
      ...(isOnMap ? { ArrowUp: [0, -1], ArrowDown: [0, 1], PageUp: [0, -leap], PageDown: [0, leap] } : { PageUp: [-leap, 0], PageDown: [leap, 0] }),
    };
    if (Object.hasOwn(moves, event.key)) {
      this.moveBy(node, ...moves[event.key], event.shiftKey);
    } else if (event.key === "Enter" || event.key === " ") {
      this.moveBy(node, 0, 0);
      if (isOnMap) this.chooseRank();
      else this.choose(this.between(this.cursor.ms, this.cursor.ms), event.shiftKey);
    } else if (event.key === "Escape") {
      const last = [...(isOnMap ? ["rank"] : []), "range", "baseline"].find((name) => store.state[name] !== null);
      if (last && !this.drag) store.set({ [last]: null });
      this.drag = this.anchor = null;
      this.leave();
    } else return;
    event.preventDefault();
  },

  moveBy(node, slices, ranks, isChoosing = false) {
    if (document.activeElement !== node) return;
    const { job, view } = this.scope;
    const within = (index, length) => Math.min(Math.max(index, 0), length - 1);
    const from = this.cursor?.ms ?? view.since;
    const slice = within(this.sliceAt(from) + slices, job.edges.length - 1);
    const rank = within((this.rankIndex() ?? job.ranks.findIndex(({ id }) => id === view.shown?.id)) + ranks, job.ranks.length);
    this.cursor = { ms: (job.edges[slice] + job.edges[slice + 1]) / 2, rankId: node.contains(this.rowCursor) ? job.ranks[rank].id : null };
    const isUnderWay = this.anchor !== null;
    this.anchor = isChoosing && slices ? this.anchor ?? from : null;
    if (this.anchor !== null) this.choose(this.between(this.anchor, this.cursor.ms), false, { replace: isUnderWay });
    const [{ left, width }, { top, bottom }] = [this.overlay, node].map((one) => one.getBoundingClientRect());
    const at = { clientX: left + width * across(job, job.edges[slice + 1]), clientY: this.cursor.rankId ? bottom : Math.max(top, 60) };
    announce(this.tell(at));
  },
};

const focusTimeline = () => document.querySelector("#lanes [tabindex]")?.focus({ preventScroll: !store.state.baseline });

const announcer = el("div", { id: "announcer", "aria-live": "polite" });
const announce = (text) => patch(announcer, text);

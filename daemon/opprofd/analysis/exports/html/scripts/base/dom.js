// Making elements and formatting numbers. Children are nodes or text, never markup: names come from the job.

// Handlers hang on the node, so that a redrawing can exchange them.
const runHandler = (event) => event.currentTarget.handlers[event.type]?.(event);

function handle(node, type, handler) {
  (node.handlers ??= {})[type] = handler;
  node.addEventListener(type, runHandler);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) handle(node, name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const threeDigits = (value) => value.toFixed(Math.abs(value) < 10 ? 2 : Math.abs(value) < 100 ? 1 : 0);

function inUnits(value, units) {
  const [size, name] = units.findLast(([, , from]) => Math.abs(value) >= from) ?? units[0];
  return `${threeDigits(value / size)} ${name}`;
}

// Each unit: its size, its name, and the value from which it is used.
const TIME_UNITS = [[0.001, "us", 0], [1, "ms", 1], [1e3, "s", 1e3], [6e4, "min", 6e5], [3.6e6, "h", 3.6e7]];
const BYTE_UNITS = ["KiB", "MiB", "GiB", "TiB"].map((name, i) => [1024 ** (i + 1), name, 1024 ** (i + 1)]);

// For the charts and the flame graph, whose figures follow the pointer. A table's cells come as text.
const FORMAT = {
  count: (value) => Math.round(value).toLocaleString("en"),
  number: (value) => value.toLocaleString("en", { maximumFractionDigits: 2 }),
  time: (ms) => (ms ? inUnits(ms, TIME_UNITS) : "0"),
  share: (share) => `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`,
  bytes: (bytes) => (Math.abs(bytes) < 1024 ? `${Math.round(bytes)} B` : inUnits(bytes, BYTE_UNITS)),
};

const baseName = (file) => file.slice(file.lastIndexOf("/") + 1);

const shareBar = (share, text) =>
  el("span", { class: "share" },
    el("span", { class: "track" }, el("i", { style: { width: `${100 * share}%` } })),
    el("span", {}, text));

// Sentences of ours quote commands in backticks.
const withCode = (text) => text.split("`").map((part, i) => (i % 2 ? el("code", {}, part) : isolated(part)));

const tooltip = {
  node: el("div", { id: "tooltip", role: "tooltip", hidden: "" }),
  show(event, ...children) {
    this.node.replaceChildren(...children.filter(Boolean));
    this.node.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = this.node;
    const below = event.clientY + 18;
    const left = Math.min(event.clientX + 12, document.documentElement.clientWidth - width - 8);
    this.node.style.left = `${Math.max(8, left)}px`;
    this.node.style.top = `${below + height > innerHeight ? event.clientY - height - 10 : below}px`;
  },
  hide() {
    this.node.hidden = true;
  },
};

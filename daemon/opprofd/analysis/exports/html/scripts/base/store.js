// What the reader has chosen. It lives in the address's fragment, so Back undoes a choice and a link restores the view.

const isString = (value) => typeof value === "string";
const isStrings = (value) => Array.isArray(value) && value.every(isString);
const isRange = (value) => Array.isArray(value) && value.length === 2 && value.every(Number.isFinite) && value[0] < value[1];

// Each choice: its value until one is made, and what a link may set it to.
const CHOICES = {
  job: [null, isString],
  range: [null, isRange],
  baseline: [null, isRange],
  against: [null, isString],
  split: [null, (value) => ["activity", "phase"].includes(value)],
  heat: [null, isString],
  rank: [null, isString],
  open: [[], isStrings],
  measure: [null, isString],
  threads: [null, isString],
  fold: [null, (value) => typeof value === "boolean"],
  zoom: [[], isStrings],
  search: ["", isString],
  line: [null, (value) => Array.isArray(value) && isString(value[0]) && Number.isInteger(value[1])],
  mergeLines: [null, (value) => typeof value === "boolean"],
};

const sameValue = (one, other) => JSON.stringify(one) === JSON.stringify(other);

function choicesIn(fragment) {
  const given = new URLSearchParams(fragment.slice(1));
  const read = (name, [unset, isValid]) => {
    try {
      const value = JSON.parse(given.get(name));
      return isValid(value) ? value : unset;
    } catch {
      return unset; // a link that was cut short
    }
  };
  return Object.fromEntries(Object.entries(CHOICES).map(([name, choice]) => [name, read(name, choice)]));
}

function fragmentOf(state) {
  const made = Object.entries(state).filter(([name, value]) => !sameValue(value, CHOICES[name][0]));
  return `#${new URLSearchParams(made.map(([name, value]) => [name, JSON.stringify(value)]))}`;
}

const store = {
  state: choicesIn(location.hash),
  listeners: [],

  // With `replace`, Back skips the change: for typing, and for keys that are held down.
  set(changes, { replace = false } = {}) {
    const next = { ...this.state, ...changes };
    if (sameValue(next, this.state)) return;
    history[replace ? "replaceState" : "pushState"](null, "", fragmentOf(next));
    this.adopt(next);
  },

  watch(names, listener) {
    this.listeners.push([names, listener]);
  },

  isOpen(part) {
    return this.state.open.includes(part);
  },

  toggle(part) {
    const { open } = this.state;
    this.set({ open: this.isOpen(part) ? open.filter((one) => one !== part) : [...open, part] });
  },

  adopt(next) {
    const changed = Object.keys(CHOICES).filter((name) => !sameValue(next[name], this.state[name]));
    this.state = next;
    for (const [names, listener] of this.listeners) if (names.some((name) => changed.includes(name))) listener(changed);
  },
};

addEventListener("popstate", () => store.adopt(choicesIn(location.hash)));

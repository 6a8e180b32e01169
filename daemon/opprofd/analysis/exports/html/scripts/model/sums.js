// Small things that all of the model uses.

const sumOf = (items, read) => items.reduce((sum, item) => sum + (read(item) ?? 0), 0);
const quotient = (part, whole) => (whole ? part / whole : null);
const leastBy = (items, read) => items.reduce((least, item) => (read(item) < read(least) ? item : least), items[0]);
const mostBy = (items, read) => leastBy(items, (item) => -read(item));

function groupsOf(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return [...groups.values()];
}

// For a getter that is worked out once.
const keepAs = (object, name, value) => Object.defineProperty(object, name, { value })[name];

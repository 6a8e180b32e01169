// Adding up one table of several parts, by the rules that its columns bring from analysis/views.

const headingOf = ({ group, name }) => `${group} ${name}`.trim();
const holdsText = ({ kind }) => ["text", "frame", "line"].includes(kind);

// The tallies of these parts, each as {shape, stored, part}, grouped by table. Tables keep their order.
function talliesOf(pool, parts, storedOf = (part) => part.tallies) {
  const found = parts.flatMap((part) => storedOf(part).map((stored) => ({ shape: pool[stored[0]], stored, part })));
  return new Map(groupsOf(found, ({ shape }) => shape.id).map((same) => [same[0].shape.id, same]));
}

class TallySum {
  // A row's key is a place in the pool, and so is the same in every part, job and recording.
  keys = [];
  #rows = new Map();
  #columns = new Map();

  constructor(pool, tallies) {
    this.pool = pool;
    const fullest = Math.max(...new Set(tallies.map(({ shape }) => shape.columns.length)));
    const telling = tallies.filter(({ shape }) => shape.columns.length === fullest);
    this.shape = mostBy(telling, ({ part }) => part.wall_ms).shape;
    for (const column of this.shape.columns) this.#columns.set(headingOf(column), { ...column, values: [], weights: [], whole: 0 });
    for (const tally of tallies) this.#add(tally);
  }

  #add({ shape, stored: [, keys, values, weights], part }) {
    const { pool } = this;
    const rows = pool[keys].map((key) => this.#rows.get(key) ?? this.#rows.set(key, this.keys.push(key) - 1).get(key));
    const sizes = pool[values[shape.columns.findIndex(({ order }) => order !== null)]];
    shape.columns.forEach((heading, place) => {
      const column = this.#columns.get(headingOf(heading));
      if (!column || values[place] === null) return;
      const [{ combine, values: sums, weights: sizeSums }, own, weight] = [column, pool[values[place]], weights[place]];
      const [ownWeights, isText] = [weight?.length && pool[weight[0]], holdsText(column)];
      if (combine === "share") column.whole += weight;
      for (let i = 0; i < rows.length; i++) {
        const row = rows[i];
        const value = isText ? pool[own[i]] : own[i];
        if (combine === "label") {
          const size = sizes?.[i] ?? part.wall_ms;
          if (!(sizeSums[row] >= size)) (sums[row] = value), (sizeSums[row] = size);
        } else if (value === null) continue;
        else if (combine === "mean") {
          const size = ownWeights ? ownWeights[i] : part.wall_ms || 1;
          sums[row] = (sums[row] ?? 0) + (ownWeights ? value : value * size);
          sizeSums[row] = (sizeSums[row] ?? 0) + size;
        } else if (sums[row] === undefined || combine === "last") sums[row] = value;
        else if (combine === "min") sums[row] = Math.min(sums[row], value);
        else if (combine === "max") sums[row] = Math.max(sums[row], value);
        else sums[row] += value;
      }
    });
  }

  // The value of each row in the column of that heading.
  column(heading, stepMs = null) {
    const column = this.#columns.get(heading);
    if (!column) return this.keys.map(() => null);
    const { combine, values, weights, whole } = column;
    if (combine === "per_step") return this.column("share").map((share) => stepMs && share * stepMs);
    const place = this.shape.columns.filter((one) => one.combine === "key").findIndex((one) => headingOf(one) === heading);
    return this.keys.map((key, row) => {
      if (combine === "key") return this.pool[this.pool[key][place]];
      if (values[row] == null) return null;
      if (combine === "share") return quotient(values[row], whole) ?? 0;
      return combine === "mean" ? (quotient(values[row], weights[row]) ?? 0) : values[row];
    });
  }

  // Each row as an object, by its columns' headings.
  records() {
    const columns = this.shape.columns.map(headingOf).map((heading) => [heading, this.column(heading)]);
    return this.keys.map((_, row) => Object.fromEntries(columns.map(([heading, values]) => [heading, values[row]])));
  }

  // As Layout.table would give it, with each row's key. A table that begins with an id keeps its order.
  table(stepMs = null, places = this.keys.map((_, row) => row)) {
    const all = (this.all ??= this.shape.columns.map((column) => ({ column, values: this.column(headingOf(column), stepMs) })));
    const lowest = Math.min(...all.map(({ column }) => column.order ?? Infinity));
    const sorting = all[0].column.kind === "id" ? [] : all.filter(({ column }) => column.order === lowest);
    const rows = [...places].sort((a, b) => sorting.reduce((order, { values }) => order || values[b] - values[a], 0));
    const shown = all.filter(({ column, values }) =>
      rows.some((row) => values[row] !== null && !(column.hidden_if_constant && values[row] === values[rows[0]])));
    const { id, view, title, note } = this.shape;
    return {
      id, view, title, note, isWholeRun: false, details: null, all_rows: rows.length,
      columns: shown.map(({ column: { name, kind, group, additive, decimals } }) => ({ name, kind, group, additive, decimals })),
      rows: rows.map((row) => shown.map(({ values }) => values[row])),
      keys: rows.map((row) => this.keys[row]),
    };
  }
}

// A function from the key of a row to the tables that it opens into.
function detailsOf(pool, tallies) {
  let sums = null;
  return (parentKey) => {
    const parts = tallies.map(({ part, stored }) => ({ wall_ms: part.wall_ms, tallies: stored[4] }));
    sums ??= [...talliesOf(pool, parts).values()].map((same) => {
      const sum = new TallySum(pool, same);
      const groups = groupsOf(sum.keys.keys(), (row) => pool[sum.keys[row]].at(-1));
      return { sum, rows: new Map(groups.map((rows) => [pool[sum.keys[rows[0]]].at(-1), rows])) };
    });
    return sums.filter(({ rows }) => rows.has(parentKey)).map(({ sum, rows }) => sum.table(null, rows.get(parentKey)));
  };
}

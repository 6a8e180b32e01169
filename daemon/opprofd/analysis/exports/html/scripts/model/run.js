// The page's data, and what can be asked of it. docs/internals/page.md says how it is laid out.

// `source` is the data's bytes, or their base64. A selection is {job, since, until, rank}, of which each may be absent.
async function openRun(source) {
  const bytes = typeof source === "string" ? bytesOfBase64(source) : source;
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const jobs = data.jobs.map((job) => new StoredJob(job, data));
  const jobOf = (selection) => jobs.find(({ head }) => head.id === selection?.job) ?? jobs[0];
  const view = (selection) => jobOf(selection).view(selection ?? {});
  const { title, weight, notes, compares, zones, tree } = data;
  return {
    title, weight, notes, compares, zones, tree, view,
    jobs: jobs.map(({ head }) => head),
    series: (selection) => jobOf(selection).series(selection?.rank),
    heat: (selection) => jobOf(selection).heat,
    diff: (before, after) => new RunDiff(view(before), view(after)),
  };
}

function bytesOfBase64(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) bytes[i] = letters.charCodeAt(i);
  return bytes;
}

const VIEWS_KEPT = 8;

class StoredJob {
  #views = new Map();
  #series = new Map();
  #places = new Map();

  constructor({ parts, ranges, ranks, ...head }, data) {
    this.data = data;
    this.ranges = ranges;
    ranges.forEach((range, place) => this.#places.set(`${range}`, place));
    // The last may be of the processes that have no rank. Those count only where no rank is chosen.
    this.groups = ranks.map((rank, place) => ({ ...rank, parts: parts[place] }));
    this.ranks = this.groups.filter(({ id }) => id);
    this.slices = head.edges.length - 1;
    const shownRanks = ranks.filter(({ id }) => id).map(({ single_steps, ...rank }) => rank);
    this.head = { ...head, ranks: shownRanks, start: head.edges[0], end: head.edges.at(-1) };
  }

  view({ since, until, rank }) {
    const { edges } = this.head;
    const nearest = (time) => edges.indexOf(leastBy(edges, (edge) => Math.abs(edge - time)));
    let [first, stop] = [since == null ? 0 : nearest(since), until == null ? this.slices : nearest(until)];
    if (stop <= first) {
      const middle = ((since ?? edges[0]) + (until ?? edges.at(-1))) / 2;
      first = Math.min(Math.max(edges.findLastIndex((edge) => edge < middle), 0), this.slices - 1);
      stop = first + 1;
    }
    const chosen = this.ranks.find(({ id }) => id === rank) ?? null;
    const key = JSON.stringify([first, stop, chosen?.id]);
    const view = this.#views.get(key) ?? new RunView(this, first, stop, chosen);
    this.#views.delete(key);
    this.#views.set(key, view);
    if (this.#views.size > VIEWS_KEPT) this.#views.delete(this.#views.keys().next().value);
    return view;
  }

  // The places of stored ranges that make up this one, in order of time. The longest is taken first.
  cover(first, stop) {
    if (first === stop) return [];
    const inside = this.ranges.filter(([from, to]) => from >= first && to <= stop);
    const [from, to] = leastBy(inside, ([from, to]) => from - to);
    return [...this.cover(first, from), this.#places.get(`${from},${to}`), ...this.cover(to, stop)];
  }

  // For each slice the rank's part, or null if it has no window there.
  slicesOf(rank) {
    return Array.from({ length: this.slices }, (_, first) => rank.parts[this.#places.get(`${first},${first + 1}`)]);
  }

  series(rankId) {
    const { id } = this.view({ rank: rankId }).shown;
    if (!this.#series.has(id)) this.#series.set(id, seriesOfRank(this, this.ranks.find((rank) => rank.id === id)));
    return this.#series.get(id);
  }

  get heat() {
    return keepAs(this, "heat", this.ranks.length > 1 ? heatOfRanks(this) : null);
  }
}

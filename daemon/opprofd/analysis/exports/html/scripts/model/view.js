// The figures of one job in one range of slices, for one rank or all. Each is worked out when it is first asked for.

const MOST_OWNING_RANKS = 8;
const isoTime = (unixMs) => new Date(unixMs).toISOString();

// Of one rank: that which holds for most of its time.
function limitOfParts(parts) {
  const wallMs = (some) => sumOf(some, (part) => part.wall_ms);
  const same = mostBy(groupsOf(parts.filter((part) => part.limit), (part) => part.limit.name), wallMs);
  return same && { ...same[0].limit, share: sumOf(same, (part) => part.limit.share * part.wall_ms) / wallMs(same) };
}

class RunView {
  #stacks = new Map();

  constructor(job, first, stop, chosen) {
    const { edges, id } = job.head;
    const cover = job.cover(first, stop);
    [this.job, this.pool, this.chosen] = [job, job.data.pool, chosen];
    [this.since, this.until] = [edges[first], edges[stop]];
    this.isWhole = first === 0 && stop === job.slices;
    // Otherwise it is added up from shorter ranges, whose breakdowns each rest on fewer samples than the report's.
    this.isExact = cover.length === 1 && (this.isWhole || !job.head.isMerged);
    this.selection = { job: id, since: first ? this.since : null, until: stop < job.slices ? this.until : null, rank: chosen?.id ?? null };
    this.groups = (chosen ? [chosen] : job.groups).map((rank) => ({ rank, parts: cover.map((place) => rank.parts[place]).filter(Boolean) }));
    this.ranks = this.groups.filter(({ rank }) => rank.id);
    this.parts = this.groups.flatMap(({ parts }) => parts);
    this.whose = job.ranks.length < 2 ? "" : (chosen?.label ?? `all ${job.ranks.length.toLocaleString("en")} ranks`);
  }

  whoseIs({ label }) {
    return this.job.ranks.length < 2 ? "" : label;
  }

  // What `report` and `diff` take after the files. A trace file is read whole, and a pid cannot be named.
  flags(suffix = "") {
    const { isRecorded, onlyRanks } = this.job.head;
    const ranks = this.chosen?.rank != null ? [this.chosen.rank] : onlyRanks;
    return [
      ...(isRecorded ? [`--since${suffix}`, isoTime(this.since), `--until${suffix}`, isoTime(this.until)] : []),
      ...(ranks.length ? [`--rank${suffix}`, ranks.join(",")] : []),
    ];
  }

  get command() {
    const { files, job } = this.job.head;
    return files.length || job ? ["opprofd report", ...files, ...(job ? ["--job", job] : []), ...this.flags()].join(" ") : "";
  }

  get durationMs() {
    let [covered, reached] = [0, -Infinity];
    for (const [start, end] of this.parts.flatMap(({ spans }) => spans).sort((a, b) => a[0] - b[0])) {
      covered += Math.max(end - Math.max(start, reached), 0);
      reached = Math.max(reached, end);
    }
    return keepAs(this, "durationMs", covered);
  }

  // The ranks that have any time here, each with its steps and its work.
  get working() {
    const present = this.ranks.filter(({ parts }) => parts.some(({ wall_ms }) => wall_ms));
    return keepAs(this, "working", present.map(({ rank, parts }) => {
      const steps = stepsOfParts(parts);
      return { rank, parts, steps, ...workOfParts(parts, steps) };
    }));
  }

  // The one that the first finding blames, or else the one that the others wait for.
  get leading() {
    const blamed = this.working.find(({ rank }) => rank.id === this.job.head.findings[0]?.rankId);
    const least = leastBy(this.working, ({ collective }) => collective)?.collective;
    const awaited = this.working.find(({ collective }) => collective <= least + this.job.data.waitsMore);
    return keepAs(this, "leading", blamed ?? awaited ?? { ...this.ranks[0], steps: null });
  }

  get shown() {
    return { id: this.leading.rank.id, label: this.leading.rank.label };
  }

  get steps() {
    const all = this.working.map(({ rank, steps }) => steps && { ...steps, whose: this.whoseIs(rank) });
    return keepAs(this, "steps", slowestSteps(all));
  }

  // A hang and a loader of the user's own are only known to the verdict, which is of the whole run.
  get limit() {
    const { limit, verdict, findings } = this.job.head;
    const needsVerdict = verdict?.outcome === "hung" || (limit?.by === "data" && findings.some(({ kind }) => kind === "data_loading"));
    if (needsVerdict || (this.isWhole && !this.chosen)) return limit && { ...limit, isWholeRun: true, whose: this.job.view({}).whose };
    // As _commonest in breakdown/limit.py: ranks that wait for the others give way to one that something else holds up.
    const known = this.working.flatMap(({ parts }) => limitOfParts(parts) ?? []);
    const held = known.filter(({ by, may_be_communication }) => by !== "communication" && !may_be_communication);
    const shares = (alike) => sumOf(alike, ({ share }) => share);
    const alike = mostBy(groupsOf(held.length ? held : known, ({ by }) => by), shares);
    return alike ? { ...alike[0], share: shares(alike) / alike.length, isWholeRun: false, whose: this.whose } : null;
  }

  get communication() {
    const sum = (name) => sumOf(this.parts, (part) => part.gpu_time?.[name]);
    const [communication_ms, hidden_ms, exposed_ms] = ["communication_ms", "overlap_ms", "exposed_communication_ms"].map(sum);
    const shares = { hidden_share: hidden_ms / communication_ms, exposed_share: exposed_ms / (sum("busy_ms") + sum("idle_ms")) };
    return communication_ms ? { whose: this.whose, communication_ms, hidden_ms, exposed_ms, ...shares } : null;
  }

  // By the work on the host or on the GPU, whichever has a rank further from the median. A finding knows better.
  get slowest() {
    if (this.working.length < 2) return null;
    const isKnown = (by) => this.working.every((one) => one[by] !== null);
    const leads = ["own", isKnown("compute") ? "compute" : "sm"].filter(isKnown).map((by) => {
      const sorted = [...this.working].sort((a, b) => a[by] - b[by]);
      return { by, one: sorted.at(-1), own_ms: sorted.at(-1)[by], median_own_ms: sorted[(sorted.length - 1) >> 1][by] };
    });
    const finding = this.isWhole && this.job.head.findings.find(({ kind }) => kind === "straggler");
    const blamed = this.working.find(({ rank }) => rank.id === finding?.rankId);
    const fitting = leads.filter(({ one }) => !blamed || one === blamed);
    const { one, ...figures } = mostBy(fitting, ({ own_ms, median_own_ms }) => own_ms - median_own_ms) ??
      { one: blamed ?? leastBy(this.working, ({ wait }) => wait), by: "wait", own_ms: null, median_own_ms: null };
    return keepAs(this, "slowest", { id: one.rank.id, label: one.rank.label, wait_share: one.wait, step_ms: one.step, ...figures });
  }

  get tallies() {
    return keepAs(this, "tallies", talliesOf(this.pool, this.parts));
  }

  // Over all of its ranks, or else over these parts. It is null if none has the table.
  sum(id, parts = null) {
    const tallies = (parts ? talliesOf(this.pool, parts) : this.tallies).get(id);
    return tallies ? new TallySum(this.pool, tallies) : null;
  }

  get tables() {
    const { order } = this.job.data;
    const firsts = [...this.tallies.values()].map(([{ shape }]) => shape).filter(({ view }) => order.includes(view));
    const shapes = firsts.sort((a, b) => order.indexOf(a.view) - order.indexOf(b.view) || a.place - b.place);
    return keepAs(this, "tables", shapes.flatMap((shape) => this.#table(shape) ?? []));
  }

  table(id) {
    return this.tables.find((table) => table.id === id);
  }

  #table({ id, scope }) {
    let tallies = this.tallies.get(id);
    if (scope === "shown") tallies = tallies.filter(({ part }) => this.leading.parts.includes(part));
    if (scope === "latest") {
      const having = new Map(tallies.map((tally) => [tally.part, tally]));
      tallies = this.groups.flatMap(({ parts }) => having.get(parts.findLast((part) => having.has(part))) ?? []);
    }
    if (!tallies.length) return null;
    const table = new TallySum(this.pool, tallies).table(this.leading.steps?.scale_ms ?? null);
    table.whose = scope === "shown" ? this.whoseIs(this.leading.rank) : this.whose;
    if (tallies.some(({ stored }) => stored[4].length)) {
      const details = detailsOf(this.pool, tallies);
      table.details = (row) => details(table.keys[row]);
    }
    return table;
  }

  get host() {
    return keepAs(this, "host", barOfView(this, "bar-host", this.leading.steps?.scale_ms ?? null));
  }

  get workers() {
    return keepAs(this, "workers", barOfView(this, "bar-workers", null));
  }

  get gpu() {
    return keepAs(this, "gpu", gpuBarOfView(this));
  }

  get measures() {
    const found = new Set(this.parts.flatMap(({ stacks }) => stacks.map(([name]) => name)));
    const all = Object.entries(this.job.data.measures).map(([name, title]) => ({ name, title }));
    return keepAs(this, "measures", all.filter(({ name }) => found.has(name)));
  }

  // How many steps or seconds the sums of all its ranks stand for. Null where that is not known of each.
  units(per, isTraced) {
    const counts = this.working.map(({ parts, steps }) => {
      if (per === "second") return sumOf(parts, (part) => (isTraced ? part.traced_ms : part.wall_ms)) / 1000;
      if (!isTraced) return quotient(sumOf(parts, (part) => part.wall_ms), steps?.scale_ms);
      return sumOf(parts, (part) => part.traced_steps) || (parts.some((part) => part.traced_ms) ? null : 0);
    });
    return counts.includes(null) ? null : sumOf(counts, (count) => count) || null;
  }

  stacks(name) {
    const measure = this.measures.find((one) => one.name === name);
    if (!measure) return null;
    if (!this.#stacks.has(name)) {
      const scale = isTracedMeasure(name) ? null : quotient(1, this.units("step", false));
      const owners = ownersOfParts(this.pool, this.parts, name, this.ranks.length > MOST_OWNING_RANKS);
      this.#stacks.set(name, { ...measure, whose: this.whose, per: scale ? "step" : "run", scale, tree: this.job.data.tree, owners });
    }
    return this.#stacks.get(name);
  }
}

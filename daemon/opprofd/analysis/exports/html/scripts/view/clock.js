// The page's one clock. Its zone is that of the findings' texts, and never the browser's.

const TICK_SECONDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
  .concat([1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440].map((minutes) => 60 * minutes));
const DAY_MS = 864e5;

function clockOf(zones, { start, end }) {
  const zoneAt = (ms) => zones.findLast(([from]) => from <= ms) ?? zones[0];
  const written = (ms) => new Date(ms + zoneAt(ms)[1]).toISOString();
  const date = (ms) => written(ms).slice(0, 10);
  const zone = (ms) => zoneAt(ms)[2];
  const crossesMidnight = date(start) !== date(end);

  function span(from, to, dated = crossesMidnight) {
    const time = (ms) => written(ms).slice(11, to > from && to - from < 1000 ? 23 : 19);
    const first = [dated && date(from), time(from), zone(from) !== zone(to) && zone(from)];
    const last = to > from ? ["–", date(to) !== date(from) && date(to), time(to)] : [];
    return [...first, ...last, zone(to)].filter(Boolean).join(" ");
  }

  // "CET (UTC+01:00)", since abbreviations are ambiguous.
  function zoneName() {
    const named = ([, offset, name]) =>
      name === "UTC" ? name : `${name} (UTC${offset < 0 ? "−" : "+"}${new Date(Math.abs(offset)).toISOString().slice(11, 16)})`;
    return [...new Set([zoneAt(start), zoneAt(end)])].map(named).join(", then ");
  }

  // At most `most` round times, each with its label.
  function ticks(most) {
    const least = Math.max((end - start) / most, end - start > 2000 ? 1000 : 0);
    const step = 1000 * TICK_SECONDS.find((seconds) => 1000 * seconds >= least) || DAY_MS * Math.ceil(least / DAY_MS);
    const offset = zoneAt(start)[1];
    const found = [];
    for (let ms = Math.ceil((start + offset) / step) * step - offset; ms <= end; ms += step) {
      const isDay = step >= DAY_MS || (step >= 6e4 && written(ms).slice(11, 16) === "00:00");
      found.push([ms, isDay ? date(ms) : written(ms).slice(11, step < 1000 ? 23 : step < 6e4 ? 19 : 16)]);
    }
    return found;
  }

  return { span, zoneName, ticks };
}

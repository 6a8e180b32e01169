// A line over time, from zero, with the nearest value under the pointer.

const CHART = { height: 124, left: 58, right: 10, top: 8, bottom: 20, fewPoints: 40 };

function roundUp(value, kind) {
  if (kind === "share" || !(value > 0)) return 1;
  const unit = kind === "bytes" ? 1024 ** Math.floor(Math.log2(value) / 10) : 1;
  const power = unit * 10 ** Math.floor(Math.log10(value / unit));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

function lineChart({ title, note, kind, points }, endMs) {
  const plot = svg("svg", { height: CHART.height, role: "img", "aria-label": `${title} over time` });
  const highest = roundUp(points.reduce((most, [, value]) => Math.max(most, value), 0), kind);
  const floor = CHART.height - CHART.bottom;
  const y = (value) => floor - (value / highest) * (floor - CHART.top);
  const x = (ms) => CHART.left + (ms / (endMs || 1)) * (plot.clientWidth - CHART.left - CHART.right);
  const marker = svg("circle", { class: "marker", r: 4, visibility: "hidden" });
  const tick = (text) => text.replace(/\.0+(?= |%|$)/, "");

  function draw() {
    const line = points.map(([ms, value]) => `${x(ms).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    const levels = [0, highest / 2, highest].flatMap((level) => [
      svg("line", { x1: x(0), x2: x(endMs), y1: y(level), y2: y(level) }),
      svg("text", { x: x(0) - 6, y: y(level) + 4, "text-anchor": "end" }, level ? tick(FORMAT[kind](level)) : "0"),
    ]);
    const times = ["start", "middle", "end"].map((anchor, i) =>
      svg("text", { x: x((endMs * i) / 2), y: floor + 15, "text-anchor": anchor }, tick(FORMAT.time((endMs * i) / 2))));
    const dots = points.length > CHART.fewPoints ? [] : points;
    plot.replaceChildren(
      ...levels,
      ...times,
      svg("polygon", { points: `${x(points[0][0])},${floor} ${line} ${x(points.at(-1)[0])},${floor}` }),
      svg("polyline", { points: line }),
      ...dots.map(([ms, value]) => svg("circle", { cx: x(ms), cy: y(value), r: 2 })),
      marker,
    );
  }

  plot.addEventListener("mousemove", (event) => {
    const distance = ([ms]) => Math.abs(x(ms) - (event.clientX - plot.getBoundingClientRect().left));
    const [ms, value] = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    fill(marker, { cx: x(ms), cy: y(value), visibility: "visible" }, []);
    tooltip.show(event, el("b", {}, FORMAT[kind](value)), ` at ${FORMAT.time(ms)}`);
  });
  plot.addEventListener("mouseleave", () => (marker.setAttribute("visibility", "hidden"), tooltip.hide()));
  const figure = el("figure", {}, el("figcaption", {}, title, " ", el("span", { class: "faint" }, note)), plot);
  new ResizeObserver(draw).observe(figure);
  return figure;
}

// A sortable table that shows its first rows and the rest on request.
//
// A column has a title, a kind (a key of FORMAT) and value(row); draw(row) may replace the plain text.
// details(row) gives a function that makes what the row opens into, or nothing.

const MORE_ROWS = 200;

function sortableTable(columns, allRows, { firstRows = 12, details = () => null, noun = "rows" } = {}) {
  columns = columns.filter((column) => allRows.some((row) => (column.value(row) ?? "") !== ""));
  const isText = (column) => column.kind === "text";
  const body = el("tbody");
  const more = el("button", { class: "more", onclick: () => ((limit += MORE_ROWS), draw()) });
  const opened = new Set();
  let rows = [...allRows];
  let limit = firstRows;
  let keep = () => true;

  const headings = columns.map((column) =>
    el("th", { class: isText(column) ? null : "figure", scope: "col" },
      el("button", { onclick: () => sortBy(column) }, column.group && el("small", {}, column.group), column.title)));

  function sortBy(column) {
    const heading = headings[columns.indexOf(column)];
    const before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : isText(column);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    rows = [...allRows].sort((one, other) => {
      const [a, b] = [column.value(one), column.value(other)];
      if (a == null || b == null) return (a == null) - (b == null); // the unknown come last either way
      return (a < b ? -1 : a > b ? 1 : 0) * (ascending ? 1 : -1);
    });
    draw();
  }

  function drawRow(row) {
    const cells = columns.map((column) => {
      const value = column.value(row);
      const content = value != null && column.draw ? column.draw(row) : format(column.kind, value);
      const long = typeof content === "string" && content.length > 24;
      return el("td", { class: isText(column) ? "name" : "figure", title: long ? content : null }, content);
    });
    const line = el("tr", {}, cells);
    const open = details(row);
    if (!open) return [line];
    let panel = null;
    const makePanel = () => (panel ??= el("tr", { class: "panel" }, el("td", { colspan: columns.length }, open())));
    const toggle = () => {
      if (opened.delete(row)) panel.remove();
      else opened.add(row), line.after(makePanel());
      line.setAttribute("aria-expanded", opened.has(row));
    };
    const onkeydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), toggle());
    fill(line, { tabindex: 0, "aria-expanded": opened.has(row), onclick: toggle, onkeydown }, []);
    return opened.has(row) ? [line, makePanel()] : [line];
  }

  function draw() {
    const kept = rows.filter(keep);
    body.replaceChildren(...kept.slice(0, limit).flatMap(drawRow));
    more.hidden = kept.length <= limit;
    more.textContent = `${FORMAT.count(Math.max(0, kept.length - limit))} more ${noun}`;
  }

  draw();
  const table = el("table", {}, el("thead", {}, el("tr", {}, headings)), body);
  const node = el("div", {}, el("div", { class: "scroll" }, table), more);
  return Object.assign(node, { filter: (test) => ((keep = test), draw()) });
}

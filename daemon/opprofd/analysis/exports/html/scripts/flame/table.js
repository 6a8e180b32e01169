// Draws a Table of analysis/views: its first rows, and the rest on request. A click on a heading sorts it.
//
// A cell is a text, or a value and its text. drawFrame(frame, text, isDetail) draws those that hold a frame.

const MORE_ROWS = 200;

function drawTable({ columns, rows: cells, all_rows, details }, drawFrame, isDetail = false) {
  const allRows = cells.map((row, i) => ({
    cells: row.map((cell) => (typeof cell === "string" ? [cell, cell] : cell)),
    details: details[i] ?? [],
  }));
  const isText = (column) => ["text", "frame", "line"].includes(column.kind);
  const body = el("tbody");
  const more = el("button", { class: "more", onclick: () => ((limit += MORE_ROWS), draw()) });
  const opened = new Set();
  let rows = [...allRows];
  let limit = isDetail ? 8 : 12;
  let keep = () => true;

  const headings = columns.map((column, i) =>
    el("th", { class: isText(column) ? null : "figure", scope: "col" },
      el("button", { onclick: () => sortBy(i) }, column.group && el("small", {}, column.group),
        el("span", {}, column.name))));

  function sortBy(index) {
    const heading = headings[index];
    const before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : isText(columns[index]);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    rows = [...allRows].sort((one, other) => {
      const [a, b] = [one, other].map(({ cells: { [index]: [value] } }) =>
        value?.file === undefined ? value : `${value.file}:${value.line}`);
      if (a == null || b == null) return (a == null) - (b == null); // the unknown come last either way
      return (a < b ? -1 : a > b ? 1 : 0) * (ascending ? 1 : -1);
    });
    draw();
  }

  function drawCell([value, text], index) {
    const column = columns[index];
    const cell = (content, title) => el("td", { class: isText(column) ? "name" : "figure", title }, content);
    if (value?.file !== undefined) return cell(drawFrame(value, text, isDetail));
    if (value !== null && column.kind === "share" && column.additive) return cell(shareBar(value, text));
    return cell(text, text.length > 24 ? text : null);
  }

  function drawRow(row) {
    const line = el("tr", {}, row.cells.map(drawCell));
    if (!row.details.length) return [line];
    const open = () => row.details.map((table) => drawTable(table, drawFrame, true));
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
    more.textContent = `${FORMAT.count(Math.max(0, kept.length - limit))} more rows`;
  }

  draw();
  const table = el("table", {}, el("thead", {}, el("tr", {}, headings)), body);
  const cut = all_rows - allRows.length;
  const node = el("div", {}, el("div", { class: "scroll" }, table), more,
    cut > 0 && el("p", { class: "faint" }, `${FORMAT.count(cut)} smaller rows are left out.`));
  const filter = (text) => ((keep = ({ cells: [[, name]] }) => name.toLowerCase().includes(text)), draw());
  return Object.assign(node, { filter });
}

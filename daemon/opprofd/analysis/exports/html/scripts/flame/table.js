// A table that takes new rows and keeps its order, filter, opened rows and focus. A click on a heading sorts it.

const TABLE = { moreRows: 200, detailRows: 8, longestUnbroken: 32 };
const TEXT_KINDS = ["text", "frame", "line"];
// Where the lines of each view's tables are looked for first.
const VIEW_HINTS = {
  workers: { role: "worker" },
  operators: { measures: ["operator"] },
  gpu: { measures: ["gpu", "operator"] },
  kernels: { measures: ["gpu"] },
};

const isFrame = (value) => value?.file !== undefined;
const isTextColumn = ({ kind }) => TEXT_KINDS.includes(kind);
const columnTitle = ({ group, name }) => (group ? `${group} ${name}` : name);
const sortValue = (value) => (isFrame(value) ? `${placeText({ file: value.file })}:${String(value.line).padStart(9)}` : value);
const searchedText = (value) => (isFrame(value) ? `${value.function} ${placeText(value)}` : String(value ?? ""));

// As Column.format in views/model.py.
function figureText(value, { kind, decimals, signed }) {
  if (typeof value === "string" || kind === "id") return String(value);
  const size = Math.abs(value);
  const fixed = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  const text = decimals == null ? FORMAT[kind](size) : size.toLocaleString("en", fixed);
  return (!/[1-9]/.test(text) ? "" : value < 0 ? "−" : signed ? "+" : "") + text;
}

function cellContent(value, column, hints) {
  if (value == null) return "-";
  if (isFrame(value)) return placeLink(value, hints, { withFunction: column.kind === "frame" });
  if (isTextColumn(column)) return shortenedName(String(value), column.name === "kernel" ? knownKernels.get(value) : undefined);
  const text = figureText(value, column);
  return column.kind === "share" && column.additive && !column.signed ? shareBar(value, text) : text;
}

// The column that names a row.
function leadColumn(columns) {
  const tests = [({ name }) => name === "kernel", (column) => isTextColumn(column) || column.kind === "id", () => true];
  return tests.map((test) => columns.findIndex(test)).find((index) => index >= 0);
}

// A row is known by its names. Rows that have the same are numbered.
function keyedRows({ columns, rows }) {
  const naming = columns.flatMap((column, i) => (isTextColumn(column) || column.kind === "id" ? [i] : []));
  const lead = leadColumn(columns);
  const byLead = rows.map((row) => JSON.stringify(row[lead]));
  const counts = Map.groupBy(byLead, (key) => key);
  const seen = new Map();
  return rows.map((values, index) => {
    const key = counts.get(byLead[index]).length > 1 ? JSON.stringify(naming.map((i) => values[i])) : byLead[index];
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return { key: `${key}${seen.get(key)}`, values, index };
  });
}

// Nodes that stay are not moved where that can be helped, since moving one drops its focus and selection.
function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, i) => parent.children[i] === node || parent.insertBefore(node, parent.children[i] ?? null));
}

// What `make` gives is kept for as long as each round of drawing asks for it.
function keptNodes() {
  let [before, now] = [new Map(), new Map()];
  return {
    round: () => ([before, now] = [now, new Map()]),
    get: (key, make) => now.set(key, before.get(key) ?? make()).get(key),
  };
}

// A table that is wider than its place is drawn as a list, with each figure beside its name.
function stackWhenNarrow(frame, table) {
  let needed = 0;
  const fit = () => {
    if (!frame.classList.contains("stacked")) needed = table.offsetWidth;
    if (frame.clientWidth) frame.classList.toggle("stacked", needed > frame.clientWidth + 1);
  };
  const observer = new ResizeObserver(() => requestAnimationFrame(fit));
  observer.observe(frame);
  observer.observe(table);
}

function tableWidget(key, { filter = false, rows: firstRows = 12, hints: givenHints } = {}) {
  let data, rows, hints;
  let [limit, order] = [firstRows, null];
  const opened = new Set();
  const kept = keptNodes();

  const caption = el("caption");
  const headings = el("tr", { role: "row" });
  const body = el("tbody", { role: "rowgroup" });
  const table = el("table", { role: "table" }, caption, el("thead", { role: "rowgroup" }, headings), body);
  const search = el("input", { class: "filter", type: "search", placeholder: "Filter rows", oninput: draw });
  const more = el("button", { class: "more", onclick: showMore });
  const remark = el("p", { class: "faint remark", role: "status" });
  const frame = el("div", { class: "rows" }, table);
  stackWhenNarrow(frame, table);

  // With every row shown, the same button hides them again, so that the focus has somewhere to stay.
  function showMore() {
    limit = limit < matching().length ? limit + TABLE.moreRows : firstRows;
    draw();
  }

  function sortBy(column) {
    const title = columnTitle(column);
    order = { title, ascending: order?.title === title ? !order.ascending : isTextColumn(column) || column.kind === "id" };
    draw();
  }

  function matching() {
    const wanted = search.value.trim().toLowerCase();
    const names = (values) => values.filter((_, i) => isTextColumn(data.columns[i]));
    const has = (value) => [searchedText(value), knownKernels.get(value)].some((text) => text?.toLowerCase().includes(wanted));
    return wanted ? rows.filter(({ values }) => names(values).some(has)) : rows;
  }

  function sorted(some) {
    const at = data.columns.findIndex((column) => columnTitle(column) === order?.title);
    if (at < 0) return some;
    return some.map((row) => [sortValue(row.values[at]), row]).sort(([a], [b]) => {
      if (a == null || b == null) return (a == null) - (b == null); // the unknown come last either way
      return (a < b ? -1 : a > b ? 1 : 0) * (order.ascending ? 1 : -1);
    }).map(([, row]) => row);
  }

  function drawHeading(column, index) {
    const title = columnTitle(column);
    const heading = kept.get(`heading ${index} ${title} ${column.kind}`, () =>
      el("th", { class: isTextColumn(column) ? null : "figure", scope: "col", role: "columnheader" },
        el("button", { "aria-label": title, onclick: () => sortBy(column) },
          column.group && el("small", {}, column.group), el("span", {}, column.name.includes("/") ? column.name : capitalised(column.name)))));
    heading.ariaSort = order?.title !== title ? null : order.ascending ? "ascending" : "descending";
    return heading;
  }

  function drawCell(row, value, index, isLead) {
    const column = data.columns[index];
    const text = isFrame(value) ? placeText(value) : knownKernels.get(value);
    return kept.get(JSON.stringify([row.key, index, column, value, text, isLead]), () => {
      const isLong = isTextColumn(column) && (column.kind === "line" ? text ?? "" : searchedText(value)).length > TABLE.longestUnbroken;
      const classes = [isTextColumn(column) ? "name" : "figure", isLead && "lead", isLong && "long", value == null && "unknown"];
      return el("td", { role: isLead ? "rowheader" : "cell", class: classes.filter(Boolean).join(" "), "data-label": columnTitle(column) },
        cellContent(value, column, hints));
    });
  }

  function drawRow(row, lead) {
    const toggle = () => (opened.delete(row.key) || opened.add(row.key), draw());
    const details = data.details?.(row.index) ?? [];
    const line = kept.get(`row ${row.key}`, () =>
      el("tr", { role: "row", onclick: (event) => !event.target.closest("button") && line.matches(".opens") && toggle() }));
    const cells = row.values.map((value, i) => drawCell(row, value, i, i === lead));
    const isOpen = details.length > 0 && opened.has(row.key);
    line.className = !details.length ? "" : isOpen ? "opens opened" : "opens";
    if (details.length) {
      const opener = kept.get(`opener ${row.key}`, () =>
        el("button", { class: "opener", "aria-label": `Details of ${searchedText(row.values[lead])}`, onclick: toggle }));
      opener.ariaExpanded = isOpen;
      if (opener.parentNode !== cells[lead]) cells[lead].prepend(opener);
    } else cells[lead]?.querySelector(".opener")?.remove();
    arrange(line, cells);
    return isOpen ? [line, drawPanel(row, details)] : [line];
  }

  function drawPanel(row, details) {
    const panel = kept.get(`panel ${row.key}`, () => el("tr", { class: "panel", role: "row" }, el("td", { role: "cell" })));
    panel.firstChild.colSpan = data.columns.length;
    arrange(panel.firstChild, details.map((detail) => {
      const inner = kept.get(`detail ${row.key} ${detail.title}`, () => tableWidget(null, { rows: TABLE.detailRows, hints }));
      inner.update({ ...detail, title: `${detail.title} of ${searchedText(row.values[0])}` });
      return inner;
    }));
    return panel;
  }

  function draw() {
    const focused = document.activeElement;
    const shown = sorted(matching());
    const lead = leadColumn(data.columns);
    kept.round();
    arrange(headings, data.columns.map(drawHeading));
    // A row that is open or has the focus stays, even when new figures put it beyond the last one shown.
    const isHeld = ({ key }) => opened.has(key) || key === focused?.closest?.("tr")?.rowKey;
    const drawn = shown.filter((row, i) => i < limit || isHeld(row));
    arrange(body, drawn.flatMap((row) => drawRow(row, lead).map((line) => Object.assign(line, { rowKey: row.key }))));
    if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
    const hidden = shown.length - drawn.length;
    more.hidden = !hidden && (limit === firstRows || shown.length <= firstRows);
    more.textContent = hidden ? `${FORMAT.count(hidden)} more row${hidden > 1 ? "s" : ""}` : "Fewer rows";
    const cut = data.all_rows - rows.length;
    const said = [search.value.trim() && `${FORMAT.count(shown.length)} of ${FORMAT.count(rows.length)} rows match.`,
      cut > 0 && `${FORMAT.count(cut)} smaller rows are left out.`].filter(Boolean).join(" ");
    if (remark.textContent !== said) remark.textContent = said;
  }

  function update(next, whose = "") {
    data = next;
    rows = keyedRows(data);
    hints = givenHints ?? VIEW_HINTS[data.view] ?? { role: "trainer" };
    const kernel = data.columns.findIndex(({ name }) => name === "kernel");
    if (kernel >= 0) knowKernels(data.rows.map((row) => row[kernel]).filter(Boolean));
    caption.replaceChildren(...isolated(whose));
    caption.hidden = !whose;
    table.ariaLabel = [data.title, whose].filter(Boolean).join(", ");
    search.ariaLabel = `Filter the rows of ${data.title}`;
    draw();
  }

  return Object.assign(el("div", { class: "table", "data-table": key }, filter && search, frame, more, remark), { update });
}

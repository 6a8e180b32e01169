// How the job's names and places are written. They are only ever set as text.

const NAMES = { longestFunction: 44, longestText: 96 };
const RIGHT_TO_LEFT = "\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc\\u{10800}-\\u{10fff}\\u{1e800}-\\u{1efff}";
const RIGHT_TO_LEFT_WORD = new RegExp(`([${RIGHT_TO_LEFT}][${RIGHT_TO_LEFT}_\\d]*)`, "gu");

// Left to itself, a right-to-left word swaps places with a neighbour of its kind, or with the number after it.
const isolated = (text) => text.split(RIGHT_TO_LEFT_WORD).map((part, i) => (i % 2 ? el("bdi", {}, part) : part));
const isolatedText = (text) => text.replace(RIGHT_TO_LEFT_WORD, "\u2067$1\u2069");
const nameNode = (text) => el("bdi", { dir: "ltr" }, isolated(text));

const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// One end has the class and the other the method, so it is the middle that goes.
function cutTo(text, length) {
  if (text.length <= length) return text;
  const letters = [...text];
  const tail = Math.floor((length - 1) / 2);
  return letters.length <= length ? text : `${letters.slice(0, length - 1 - tail).join("")}…${tail ? letters.slice(-tail).join("") : ""}`;
}

// A shortened name is a button that shows the whole of it.
function shortenedName(full, short = cutTo(full, NAMES.longestText)) {
  if (short === full) return nameNode(full);
  const onclick = ({ currentTarget: button }) => {
    const isWhole = button.getAttribute("aria-expanded") !== "true";
    button.setAttribute("aria-expanded", isWhole);
    button.replaceChildren(nameNode(isWhole ? full : short));
  };
  return el("button", { class: "shortened", title: full, "aria-expanded": false, onclick }, nameNode(short));
}

const pathEnd = (path, parts) => path.split("/").slice(-parts).join("/");
let fileLabels = new Map();

// Files of one name get as many folders as tell them apart, and a library gives way.
function knowFiles(files) {
  fileLabels = new Map();
  for (const namesakes of Map.groupBy(files, ([path]) => pathEnd(path, 1)).values()) {
    const own = namesakes.filter(([, kind]) => kind === "user");
    for (const rivals of [namesakes, own]) {
      const paths = [...new Set(rivals.map(([path]) => path))];
      let parts = 1;
      while (new Set(paths.map((path) => pathEnd(path, parts))).size < paths.length) parts++;
      for (const path of paths) fileLabels.set(path, pathEnd(path, parts));
    }
  }
}

const placeText = ({ file, line }) => (fileLabels.get(file) ?? pathEnd(file, 1)) + (line ? `:${line}` : "");

// A line of code, which leads into the flame graph. The hints say where to look first: see `locate`.
function placeLink(frame, hints = {}, { withFunction = true } = {}) {
  if (!frame.file) return shortenedName(frame.function);
  const onclick = () => dispatchEvent(new CustomEvent("showline", { detail: { frame, hints } }));
  const title = `${frame.function}\n${frame.file}:${frame.line}\nShow it in the flame graph`;
  return el("button", { class: "link place", title: isolatedText(title), onclick },
    withFunction && frame.function && [nameNode(cutTo(frame.function, NAMES.longestFunction)), " "],
    el("span", { class: "file" }, nameNode(placeText(frame))));
}

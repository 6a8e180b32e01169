// The job's name and facts, and the theme.

function setDark(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  dispatchEvent(new Event("themechange"));
}

function followTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  setDark(dark.matches);
  dark.addEventListener("change", () => setDark(dark.matches));
}

// The job's name and its files. A trace file's job has no name but the file's.
const pageTitles = (run, job) => [job && !run.title.includes(job.title) && job.title, run?.title].filter(Boolean);

function pageHeader(run, scope) {
  const [name = "opprofd", files] = pageTitles(run, scope?.job);
  const onclick = () => setDark(document.documentElement.dataset.theme !== "dark");
  const { job, clock } = scope ?? {};
  const facts = job ? [...job.facts, job.start && clock.span(job.start, job.end, true)] : [];
  return el("header", {},
    el("div", {},
      el("h1", {}, isolated(name), files && [" ", el("span", { class: "faint" }, isolated(files))]),
      el("p", { class: "facts faint" }, facts.filter(Boolean).map((fact) => el("span", {}, nameNode(fact))))),
    el("button", { id: "theme", onclick }, "Light / dark"));
}

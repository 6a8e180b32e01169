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

function pageHeader(run, scope) {
  const onclick = () => setDark(document.documentElement.dataset.theme !== "dark");
  const { job, clock } = scope ?? {};
  const facts = job ? [...job.facts, job.start && clock.span(job.start, job.end, true)] : [];
  return el("header", {},
    el("div", {},
      el("h1", {}, isolated(job?.title || run?.title || "opprofd"),
        job?.title && run.title !== job.title && [" ", el("span", { class: "faint" }, isolated(run.title))]),
      el("p", { class: "facts faint" }, facts.filter(Boolean).map((fact) => el("span", {}, nameNode(fact))))),
    el("button", { id: "theme", onclick }, "Light / dark"));
}

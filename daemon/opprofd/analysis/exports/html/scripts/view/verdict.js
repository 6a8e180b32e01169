// The verdict and its findings. They are of the whole run, whatever the page is narrowed to.

const OUTCOMES = { finding: "Bottleneck", hung: "Hung", no_bottleneck: "No bottleneck", cannot_tell: "Cannot tell" };

const findingName = ({ kind }) => kind.replaceAll("_", " ");

// For figures that do not narrow. It stands out while the rest of the page does.
const wholeRunNote = ({ job, view, rank, other }) =>
  el("span", { class: view.isWhole && !rank ? "faint" : "asking" }, dotted(other && "B", "whole run", job.ranks.length > 1 && "all ranks"));

function verdictSection(scope) {
  const { job } = scope;
  const { outcome, headline, summary } = job.verdict ?? {};
  const one = (finding, index) =>
    index ? disclosure(`finding/${finding.kind}/${finding.rankId ?? ""}/${finding.frame?.line ?? ""}`, withCode(finding.message), () => findingBody(scope, finding))
      : findingBody(scope, finding, !headline.includes(finding.message));
  return outcome && el("section", { id: "verdict", class: outcome },
    el("p", { class: "outcome" }, OUTCOMES[outcome], wholeRunNote(scope)),
    el("h2", {}, withCode(headline)),
    job.findings.map(one),
    summary && !headline.includes(summary) && el("p", { class: "summary" }, el("b", {}, "Time: "), isolated(summary)));
}

function findingBody({ run, job, clock }, finding, withMessage = false) {
  const { rankId, share, message, frame, evidence, advice, since_unix_ms: since, until_unix_ms: until } = finding;
  const rank = job.ranks.length > 1 && job.ranks.find(({ id }) => id === rankId);
  const hasBefore = since > (job.start + job.edges[1]) / 2 && until > since && run.view({ job: job.id, until: since }).steps;
  const compare = () => {
    store.set({ baseline: [job.start, since], range: [since, until], rank: rank ? rank.id : null });
    document.getElementById("time").scrollIntoView();
  };
  return el("article", {},
    withMessage && el("h3", {}, withCode(message)),
    el("p", { class: "tags" },
      el("span", { class: "tag" }, findingName(finding)),
      since != null && el("span", { class: "tag" }, clock.span(since, until)),
      share != null && el("span", { class: "tag" }, `${FORMAT.share(share)} at stake`),
      frame && placeLink(frame, finding),
      rank && el("button", { class: "action", onclick: () => store.set({ rank: rank.id }) }, `Show ${rank.label}`),
      hasBefore && el("button", { class: "action before-after", onclick: compare }, "Compare before and after")),
    evidence.length > 0 && el("ul", {}, evidence.map((line) => el("li", {}, withCode(line)))),
    advice && el("p", {}, el("b", {}, "Try: "), withCode(advice)));
}

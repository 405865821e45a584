// Text enters the page only as text nodes. Rows are drawn a page at a time, and their bodies when opened.
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const questions = JSON.parse(byId("data").textContent);
const searchable = questions.map((question) => [question.text, ...question.options].join("\n").toLowerCase());
let matches = [];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children.filter(Boolean));
  return made;
}

function section(title, items) {
  return items.length ? [element("h3", title), element("ol", ...items.map((item) => element("li", ...item)))] : [];
}

function body(question) {
  const notes = [
    question.context,
    question.text,
    question.options.join("\n"),
    `Answered ${question.answer || "nothing"}; the label is ${question.label || "not shown"}. (${question.flags.join(", ")})`,
    question.error,
    question.copy && `Near-copy in the pool: ${question.copy}`,
  ];
  const ballots = question.ballots.map((ballot) => [
    element("b", ballot.vote),
    ballot.order && `, with the options shown in the order ${ballot.order}`,
    element("p", ballot.reply),
  ]);
  return element(
    "div",
    ...notes.filter(Boolean).map((note) => element("p", note)),
    ...section("Ballots", ballots),
    ...section("Demos, nearest last", question.demos.map((demo) => [demo])),
  );
}

function row(question) {
  const outcome = element("b", question.flags[0]);
  outcome.className = question.flags[0];
  const details = element("details", element("summary", outcome, question.text.slice(0, 200)));
  details.addEventListener("toggle", () => details.append(body(question)), { once: true });
  return details;
}

function showMore() {
  const shown = byId("questions").childElementCount;
  byId("questions").append(...matches.slice(shown, shown + PAGE).map(row));
  byId("more").hidden = shown + PAGE >= matches.length;
}

function filter() {
  const words = byId("search").value.toLowerCase();
  const flag = byId("flag").value;
  matches = questions.filter((question, at) => (!flag || question.flags.includes(flag)) && searchable[at].includes(words));
  byId("matches").textContent = `${matches.length.toLocaleString("en")} of ${questions.length.toLocaleString("en")}`;
  byId("questions").replaceChildren();
  showMore();
}

const flags = new Set(questions.flatMap((question) => question.flags));
byId("flag").append(...[...flags].sort().map((flag) => new Option(flag)));
byId("search").addEventListener("input", filter);
byId("flag").addEventListener("change", filter);
byId("more").addEventListener("click", showMore);
filter();

// The list of questions: what it shows, its address, its export and its printing.
const PAGE = 50;
const PRINTED_WHOLE_UP_TO = 100;
const list = byId("questions");
const opened = new Set();
let matches = [];
let lastTypedIn = null;

const perRun = data.questions.filter((question) => !question.repeat).length;
data.questions.forEach((question, at) => (question.number = (at % perRun) + 1));

// Rows are drawn a page at a time, and their bodies when opened, so that thousands of questions stay quick.
function row(question) {
  const summary = summaryLine(question, heading(question));
  const details = element("details", { className: "question", id: `q-${question.id}`, open: opened.has(question.id) }, summary);
  const fill = () => details.childElementCount > 1 || details.append(body(question));
  if (details.open) fill();
  summary.addEventListener("click", () => {
    fill();
    opened[details.open ? "delete" : "add"](question.id);
    remember();
  });
  return details;
}

function show(count) {
  const rows = matches.slice(list.childElementCount, count).map(row);
  list.append(...rows);
  byId("more").hidden = list.childElementCount >= matches.length;
  return rows;
}

function matchesInWords() {
  const [some, all] = [matches.length, data.questions.length].map((count) => count.toLocaleString("en"));
  if (!matches.length) return `None of the ${all} questions match.`;
  const score = matches.reduce((sum, question) => sum + question.score, 0) / matches.length;
  const accuracy = matches.some((question) => question.error) ? "" : `, with ${percent(score)} accuracy`;
  return `${some} of ${all} ${data.repeats ? "answers" : "questions"}${accuracy}`;
}

function refresh(atLeast = PAGE) {
  const tests = activeFilters().map((filter) => filter.test(filter.get()));
  matches = data.questions.filter((question) => tests.every((test) => test(question)));
  // A row that is sought by its number comes before those that only mention that number.
  const sought = soughtRow(byId("search").value);
  if (sought) matches.sort((one, other) => (placeOf(other) === sought) - (placeOf(one) === sought));
  const places = new Map(matches.map((question, at) => [question.id, at]));
  for (const id of opened) if (!places.has(id)) opened.delete(id);
  byId("matches").textContent = matchesInWords();
  byId("meanings").textContent = activeFilters().flatMap((filter) => filter.meaning ?? []).join(" ");
  byId("clear").hidden = !tests.length;
  list.replaceChildren();
  show(Math.max(PAGE, atLeast, ...[...opened].map((id) => Math.ceil((places.get(id) + 1) / PAGE) * PAGE)));
}

// Each change is a step for Back, except that a run of typing in one box is a single step.
function remember(typedIn = null) {
  const state = [...activeFilters().map((filter) => [filter.name, filter.get()]), ...[...opened].map((id) => ["open", id])];
  const address = `#${new URLSearchParams(state)}`;
  if (address === (location.hash || "#")) return;
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history[typedIn && typedIn === lastTypedIn ? "replaceState" : "pushState"](null, "", address);
  lastTypedIn = typedIn;
}

function restore(address = location.hash) {
  const state = new URLSearchParams(address.slice(1));
  const focused = document.activeElement.closest("#questions > *")?.id;
  const before = new Set(opened);
  for (const filter of filters) filter.set(state.get(filter.name) ?? "");
  opened.clear();
  for (const id of state.getAll("open")) opened.add(id);
  lastTypedIn = null;
  refresh(list.childElementCount);
  const fresh = [...opened].findLast((id) => !before.has(id));
  if (fresh) goTo(byId(`q-${fresh}`).firstChild);
  else if (focused) (byId(focused)?.firstChild ?? byId("search")).focus({ preventScroll: true });
}

// A spreadsheet runs a cell that starts like a formula, unless a quote mark comes first. Some split cells at semicolons.
function cell(value) {
  const text = String(value ?? "").replace(/([;\t\n])(?=[ "]{0,20}[=+\-@])/g, "$1'");
  const formula = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/.test(text) && !/^[+-]?\d+(\.\d+)?$/.test(text);
  return `"${formula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function exportCsv() {
  const inputsOf = (question) => [...(question.before ?? []), ...(question.after ?? [])].filter((field) => field.text);
  const inputs = [...new Set(data.questions.flatMap(inputsOf).map((field) => field.name))];
  const options = data.questions.reduce((most, question) => Math.max(most, question.options?.length ?? 0), 0);
  const ours = [
    ["row", (question) => question.row],
    ...(data.repeats ? [["run", (question) => question.repeat + 1]] : []),
    ...inputs.map((name) => [name, (question) => inputsOf(question).find((field) => field.name === name)?.text]),
    ...data.letters.slice(0, options).map((letter, at) => [letter, (question) => question.options?.[at]?.text]),
    ...["key", "answer", "outcome", "score"].map((name) => [name, (question) => question[name]]),
    ["tally", (question) => question.tally],
    ["marks", (question) => [question.part, ...question.marks].filter(Boolean).join("; ")],
  ];
  const clashes = (name) => ours.some(([taken]) => taken === name);
  const theirs = data.columns.map((name, at) => [clashes(name) ? `data_${name}` : name, (question) => question.columns[at]]);
  const columns = [...ours, ...theirs];
  const rows = [columns.map(([name]) => name), ...matches.map((question) => columns.map(([, valueOf]) => valueOf(question)))];
  // The mark at the start tells Excel that this is UTF-8.
  const file = new Blob(["\ufeff", ...rows.map((cells) => `${cells.map(cell).join(",")}\r\n`)], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "questions.csv" }).click();
}

whilePrinting(() => {
  const chosen = activeFilters().map((filter) => `${filter.label}: ${filter.get()}`);
  const printed = matches.map((question) => {
    const withWorkings = byId("print-whole").checked || opened.has(question.id);
    const top = element("header", {}, heading(question));
    return element("article", { className: "question" }, top, body(question, { withWorkings, unfolded: true }));
  });
  const intro = sentences("", `${matchesInWords()}.`, chosen.length && `The filters are ${listed(chosen)}.`);
  byId("printed").replaceChildren(element("div", {}, intro, printed));
  return () => byId("printed").replaceChildren();
});

byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", ({ target }) => {
  refresh();
  remember(target.type === "search" ? target : null);
});
byId("clear").addEventListener("click", () => {
  for (const filter of filters) filter.set("");
  refresh();
  remember();
  byId("search").focus();
});
byId("more").addEventListener("click", () => show(list.childElementCount + PAGE)[0].firstChild.focus());
byId("export").addEventListener("click", exportCsv);
byId("print-whole").checked = data.questions.length <= PRINTED_WHOLE_UP_TO;
addEventListener("popstate", () => restore());
// Following such a link would take a notebook's frame away from the page.
for (const link of document.querySelectorAll("#suspects a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    opened.clear();
    restore(link.getAttribute("href"));
    remember();
  });
}
restore();
if (activeFilters().length && !opened.size) byId("filters").scrollIntoView();

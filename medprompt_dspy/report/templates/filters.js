// The controls that narrow the list. Each has a name in the address, and a question must pass them all.
const MOST_CHOICES = 100;
const BLANK = "(blank)";
const MEANINGS = {
  "split vote": "In a split vote, more than a trace of the vote went to another answer.",
  "spoiled ballot": "A spoiled ballot held no answer that could be read.",
  "asked for its letter": "A model is asked for its letter when its reply states no clear answer.",
  "forced ballot": "In a forced ballot, a local model gave no answer and was made to state one.",
  "cut off": "A reply is cut off when it reaches the limit on tokens.",
  "near-copy": "A near-copy is a question in the pool with almost the same words.",
  "short of demos": "A question is short of demos if the pool had fewer than the program asks for.",
  abstained: "A calibrated program abstains when its confidence is too low.",
  refused: "A provider may refuse a question as too long, or by its filter.",
  "suspect key": "A key is suspect when most of the vote went to one other answer.",
};
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").replace(/[‘’ʼ′]/g, "'").replace(/[“”]/g, '"').toLowerCase();
const placeOf = (question) => question.row ?? question.number;
const soughtRow = (text) => Number(text.match(/^\s*(?:row|no\.?|#)?\s*(\d+)\s*$/i)?.[1]);
const inOrder = (values) => [...new Set(values)].sort(new Intl.Collator("en", { numeric: true }).compare);

// Values are given by their place in the list, since a form would tidy the spaces and line breaks in a user's text.
function choiceFilter(name, label, valueOf, values) {
  const input = element("select", { name }, new Option("Any", ""), values.map((value, at) => new Option(clipped(value, 60), at)));
  return {
    name,
    label,
    control: element("label", {}, label, input),
    get: () => values[input.value] ?? "",
    set: (value) => (input.value = values.includes(value) ? values.indexOf(value) : ""),
    test: (value) => (question) => valueOf(question) === value,
  };
}

function wordFilter(name, label, textOf, input = element("input", { name, type: "search", placeholder: "Contains" })) {
  const texts = new Map();
  const foldedText = (question) => texts.get(question) ?? texts.set(question, folded(textOf(question))).get(question);
  return {
    name,
    label,
    control: input.isConnected ? null : element("label", {}, label, input),
    get: () => input.value.trim(),
    set: (value) => (input.value = value),
    test(value) {
      const words = folded(value).split(/\s+/);
      return (question) => words.every((word) => foldedText(question).includes(word));
    },
  };
}

function markFilter(mark) {
  const name = mark.replaceAll(" ", "-");
  const input = element("input", { type: "checkbox", name });
  const count = data.questions.filter((question) => question.marks.includes(mark)).length;
  return {
    name,
    label: capital(mark),
    meaning: MEANINGS[mark],
    control: element("label", { title: MEANINGS[mark] }, input, capital(mark), element("span", { className: "soft" }, ` ${count.toLocaleString("en")}`)),
    get: () => (input.checked ? "yes" : ""),
    set: (value) => (input.checked = Boolean(value)),
    test: () => (question) => question.marks.includes(mark),
  };
}

// A list to choose from where that is short enough, and no filter where there is nothing to tell apart.
function filterBy(name, label, textOf, order = inOrder) {
  const valueOf = (question) => textOf(question) || BLANK;
  const values = order(data.questions.map(valueOf));
  if (values.length < 2) return [];
  const fewAndShort = values.length <= MOST_CHOICES && values.every((value) => value.length <= 120);
  return fewAndShort ? choiceFilter(name, label, valueOf, values) : wordFilter(name, label, valueOf);
}

function searchable(question) {
  const parts = [question.before, question.options, question.after].flatMap((each) => each ?? []);
  return [...parts.map((part) => part.text ?? ""), ...question.columns].join("\n");
}

const choices = [
  filterBy("outcome", "Outcome", (question) => question.outcome),
  filterBy("tally", "Tally", (question) => question.strength, (found) => [...data.strengths, BLANK].filter((each) => found.includes(each))),
  filterBy("key", "Key", (question) => question.key),
  filterBy("answer", "Answer", (question) => question.answer),
  filterBy("part", "Part", (question) => question.part),
  filterBy("run", "Run", (question) => `${question.repeat + 1}`),
  data.columns.map((name, at) => filterBy(`column.${name}`, name, (question) => question.columns[at])),
].flat(2);
const marks = inOrder(data.questions.flatMap((question) => question.marks)).map(markFilter);
const byWords = wordFilter("search", "Search", searchable, byId("search"));
const search = {
  ...byWords,
  test(value) {
    const [row, hasWords] = [soughtRow(value), byWords.test(value)];
    return (question) => placeOf(question) === row || hasWords(question);
  },
};
const filters = [search, ...choices, ...marks];
const activeFilters = () => filters.filter((filter) => filter.get());

byId("choices").append(...choices.map((filter) => filter.control));
byId("marks").append(...marks.map((filter) => filter.control));

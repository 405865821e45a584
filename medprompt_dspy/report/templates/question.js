// Drawing one question, with its ballots and demos, and the list of suspect keys.
const data = JSON.parse(document.getElementById("data").textContent);

const BALLOT_NOTES = {
  spoiled: "No answer could be read from it, so it did not vote.",
  retried: "The first reply held no answer, so the model was tried again.",
  asked: "This reply stated no clear answer, so the model was asked for it in a follow-up turn, which is not kept.",
  forced: "The model gave no answer, and was made to state one.",
  truncated: "The reply was cut off at the limit on tokens.",
};

const byId = (id) => document.getElementById(id);
const percent = (share) => `${(share * 100).toFixed(1)}%`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const listed = (items) => new Intl.ListFormat("en-GB").format(items);
const clipped = (text, length) => (text.length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);
const sentences = (className, ...parts) => parts.some(Boolean) && element("p", { className }, parts.filter(Boolean).join(" "));
const titleOf = (item) => item.title ?? ((item.before?.find((field) => field.name === "question") ?? item.before?.[0])?.text || "(picture)");

function pictures(part) {
  return (part.pictures ?? []).map((number) => {
    const { source, reduced } = data.pictures[number];
    if (!source) return element("span", { className: "aside" }, "This picture is not a readable PNG, JPEG, GIF or WebP, so it is not shown.");
    return [
      element("img", { src: source, alt: "A picture that belongs to the question" }),
      reduced && element("span", { className: "aside" }, "This copy is reduced. The model was sent the original."),
    ];
  });
}

function fields(parts = []) {
  return parts.map((part) =>
    element(
      "p",
      { className: "text" },
      part.text && part.name !== "question" && element("span", { className: "name" }, capital(part.name)),
      part.text,
      pictures(part),
    ),
  );
}

function content(item) {
  const options = (item.options ?? []).map((option, at) => {
    const letter = data.letters[at];
    const [isKey, isChosen] = [item.keyLetters, item.answerLetters].map((letters) => letters?.includes(letter));
    const mark = isKey && isChosen ? "Key and answer" : isKey ? "Key" : isChosen && "Answer";
    return element(
      "li",
      { className: isKey ? "key" : isChosen ? "chosen" : "" },
      element("b", {}, letter),
      element("div", { className: "text" }, option.text, pictures(option)),
      mark && element("span", {}, mark),
    );
  });
  return [fields(item.before), options.length && element("ol", { className: "options" }, options), fields(item.after)];
}

// A shuffled ballot's reply uses the letters that it was shown, which otherwise seem to contradict its vote.
function lettering(ballot) {
  if (!ballot.order) return [];
  if (ballot.order.every((position, at) => position === at)) return ["It saw the options in your order."];
  const shown = (ballot.letters ?? []).map((letter) => data.letters[ballot.order.indexOf(data.letters.indexOf(letter))]);
  const pairs = ballot.order.map((position, at) => `${data.letters[at]}\u00a0→\u00a0${data.letters[position]}`);
  return [
    "It saw the options shuffled.",
    shown.length && `${listed(shown)} as shown ${shown.length > 1 ? "are" : "is"} your ${listed(ballot.letters)}.`,
    `From its letters to yours: ${pairs.join(", ")}.`,
  ];
}

function replyOf(ballot, unfolded) {
  const odds = ballot.probabilities?.map(([letter, share]) => `${letter}\u00a0${percent(share)}`);
  const thinking = ballot.thinking && [element("summary", {}, "Hidden thinking"), element("blockquote", {}, ballot.thinking)];
  return [
    sentences("aside", ...lettering(ballot), ...(ballot.marks ?? []).map((mark) => BALLOT_NOTES[mark])),
    sentences("aside", odds && `Its probabilities${ballot.order ? ", by your letters," : ""} were ${listed(odds)}.`),
    thinking && element("details", { open: unfolded }, thinking),
    ballot.reply && element("blockquote", {}, ballot.reply),
  ];
}

function ballotCard(ballot, at, all, unfolded) {
  const vote = ballot.marks?.includes("spoiled") ? "is spoiled" : `voted for ${clipped(ballot.vote ?? "nothing", 200)}`;
  const details = [
    data.panel && ballot.model,
    all.some((each) => each.weight !== 1) && `weight ${+ballot.weight.toPrecision(3)}`,
    ballot.tokens && `${ballot.tokens.toLocaleString("en")} output token${ballot.tokens > 1 ? "s" : ""}`,
    ballot.price,
  ].filter(Boolean);
  return element(
    "div",
    { className: "card ballot" },
    element("p", {}, element("b", {}, `Ballot ${at + 1} ${vote}`), element("span", { className: "soft" }, details.map((each) => ` · ${each}`))),
    replyOf(ballot, unfolded),
  );
}

function demoCard(demo, at, unfolded) {
  const versions = data.demos[demo.id];
  const heading = [element("b", {}, `Demo ${at + 1}`), element("span", { className: "soft" }, ` · similarity ${demo.similarity.toFixed(2)}`)];
  if (!versions) return element("div", { className: "card demo" }, heading, ` · ${demo.text}`);
  return element(
    "details",
    { className: "card demo", open: unfolded },
    element("summary", {}, heading, element("span", { className: "opening" }, ` · ${clipped(titleOf(versions[0]), 70)}`)),
    versions.map((each) => [sentences("aside", versions.length > 1 && `As shown to ${each.predictor}:`), content(each)]),
  );
}

function result(question) {
  const vote = question.several ? ". The closest vote on any one option was" : ", by a vote of";
  return sentences(
    "text",
    question.answer ? `The program answered ${question.answer}${question.tally ? `${vote} ${question.tally}` : ""}.` : "The program gave no answer.",
    question.key && `The key is ${question.key}.`,
    question.outcome === "partly right" && `It scored ${+question.score.toFixed(3)}.`,
    question.confidence !== null && `Its confidence was ${percent(question.confidence)}.`,
    question.marks.includes("abstained") && "That is too low, so it abstained.",
    question.marks.includes("refused") && "The provider refused this question.",
  );
}

function workings(question, unfolded) {
  const { ballots, demos } = question;
  return [
    ballots && [element("h3", {}, "Ballots"), ballots.map((ballot, at) => ballotCard(ballot, at, ballots, unfolded))],
    demos && [
      element("h3", {}, "Demos"),
      sentences(
        "aside",
        "These solved questions came before this one in the prompt, with the most similar last.",
        demos.some((demo) => !data.demos[demo.id]) && "Where only a question's opening is shown, the run kept no more of it.",
      ),
      demos.map((demo, at) => demoCard(demo, at, unfolded)),
    ],
  ];
}

function body(question, { withWorkings = true, unfolded = false } = {}) {
  const columns = data.columns.map((name, at) => question.columns[at] && `${name}: ${question.columns[at]}`).filter(Boolean);
  return element(
    "div",
    { className: "body" },
    content(question),
    result(question),
    sentences("text alarming", question.error),
    sentences("note", question.copy && `The pool has a near-copy of it: ${question.copy}`),
    sentences("aside text", [question.part, ...columns].filter(Boolean).join(" · ")),
    withWorkings && workings(question, unfolded),
  );
}

function heading(question) {
  const place = question.row === null ? `No. ${question.number}` : `Row ${question.row}`;
  return [
    element("span", { className: `tag outcome ${question.outcome.replace(" ", "-")}` }, capital(question.outcome)),
    element("span", { className: "place" }, place, data.repeats && `, run\u00a0${question.repeat + 1}`),
  ];
}

function summaryLine(item, ...start) {
  const brief = [item.key && `key ${clipped(item.key, 14)}`, item.answer && `answer ${clipped(item.answer, 14)}`];
  return element(
    "summary",
    {},
    start,
    element("span", { className: "title" }, clipped(titleOf(item), 240)),
    element("span", { className: "brief" }, brief.filter(Boolean).join(" · ")),
  );
}

// A suspect key, with the reasoning of a ballot that voted against it. Its question is on this page, or on its run's.
function suspectRow(suspect, at) {
  const { ballot, key, answer, evidence } = suspect;
  const summary = summaryLine(suspect, element("span", { className: "tag outcome" }, `Suspect ${at + 1}`));
  summary.append(element("span", { className: "evidence" }, `${suspect.where} · ${evidence}`));
  const href = `${suspect.page}#${new URLSearchParams({ open: suspect.id })}`;
  const reasoning = [element("p", {}, element("b", {}, `A reply from ${suspect.model}`)), replyOf(ballot, false)];
  const inside = element(
    "div",
    { className: "body" },
    content(suspect),
    sentences("text", `The key is ${key}, but ${answer} was chosen by ${evidence}.`),
    (ballot.reply || ballot.thinking) && element("div", { className: "card" }, reasoning),
    (suspect.page || data.questions.length) && element("a", { href, className: "save" }, "Open the question, with all its ballots"),
  );
  return element("details", { className: "question suspect" }, summary, inside);
}

byId("suspects")?.append(...data.suspects.map(suspectRow));

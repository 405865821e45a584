// The list of suspect keys, each with the reasoning of a ballot that voted against it.
function suspectRow(suspect, at) {
  const { ballot, key, answer } = suspect;
  const start = [
    element("span", { className: "tag outcome" }, `Suspect ${at + 1}`),
    element("span", { className: "place" }, suspect.row !== null && `Row ${suspect.row}`),
  ];
  const reasoning = [element("p", {}, element("b", {}, `A reply from ${suspect.model}`)), replyOf(ballot, false)];
  const inside = element(
    "div",
    { className: "body" },
    content(suspect),
    sentences("text", `The key is ${key}, but ${answer} was chosen by ${suspect.evidence}.`),
    sentences("aside", `It is in ${suspect.where}.`),
    (ballot.reply || ballot.thinking) && element("div", { className: "card" }, reasoning),
  );
  return element("details", { className: "question" }, summaryLine(suspect, start), inside);
}

byId("suspects")?.append(...data.suspects.map(suspectRow));

"""The parts of a run's view, which an ablation's shares."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report import charts
from medprompt_dspy.report.view import (
    UNFINISHED,
    Block,
    DataCell,
    DataTable,
    Section,
    Text,
    Tile,
    accuracy_cell,
    count_cell,
    money_cell,
    share_cell,
)
from medprompt_dspy.report.wording import capital, counted, day
from medprompt_dspy.runs.names import method_of, model_of
from medprompt_dspy.runs.statistics import Estimate
from medprompt_dspy.studies.summary import PositionBias, Summary
from medprompt_dspy.support.text import dollars, shorten

# With less than this, the table says all that a chart could, and Matplotlib needn't be loaded.
_CHART_FROM_QUESTIONS, _CHART_FROM_POINTS = 50, 3
_COVERAGE_ROWS = 6
_NAMED = 5  # Of the questions that a note is about.
_MARGIN = "the winner's lead over the runner-up, as a share of the votes cast"


def facts_of(summary: Summary, sample: str) -> dict[str, str]:
    if summary.sample.repeats > 1:
        sample += f", each asked under {summary.sample.repeats} seeds"
    if summary.sample.group:
        sample += f", grouped by {summary.sample.group}"
    pool = "None"
    if size := sum(demos["pool_questions"] for demos in summary.settings["demos"] if demos["k"]):
        pool = counted(size, "question") + (f" from {summary.pool}" if summary.pool else "")
        if summary.sample.leave_one_out:
            pool += ", each hidden from its own demos"
    return {
        "Model": model_of(summary.settings),
        "Program": method_of(summary.settings),
        "Date": day(summary.date),
        "Data": summary.data or "Not named",
        "Sample": capital(sample),
        "Demo pool": pool,
    }


def tiles_of(summary: Summary) -> list[Tile]:
    (low, high), total = summary.interval, summary.cost.total
    accuracy = Tile("Accuracy", share_cell(summary.accuracy), f"The 95% interval is {low:.1%} to {high:.1%}.")
    if summary.errors:
        accuracy = Tile("Accuracy", UNFINISHED, "Until it is run again, the figures below count each error as wrong.")
    answered = "" if summary.errors or summary.unanswered else "Every one got an answer."
    calls = counted(total.calls, "call")
    cost = Tile("Total cost", money_cell(total.dollars), f"That is for all {calls}.")
    if total.dollars is None:
        cost = Tile("Total cost", DataCell(calls), "A model's price is unknown. Give it with set_price or --price.")
    if summary.kind == "ablation":
        accuracy = accuracy._replace(name="The whole program's accuracy")
    return [accuracy, Tile("Questions", count_cell(summary.questions), answered), cost]


def notes_of(summary: Summary, *, selects_several: bool) -> Iterator[Text]:
    terms = "A 95% interval is the range in which the accuracy on many more such questions is likely to lie."
    if selects_several and summary.settings["metric"] == "correct":
        terms += " An answer counts as right only if it has every option of the key and no other."
    if any(demos["k"] for demos in summary.settings["demos"]):
        terms += " A demo is a solved question from the pool, shown to the model as an example."
    yield Text(terms, ["95% interval", "demo"], "aside")
    for words in _cautions(summary):
        yield Text(words, style="note")


def _cautions(summary: Summary) -> Iterator[str]:
    if summary.held_out:
        yield (
            "These figures cover only the eyes-on questions, which you may look at while you tune. Another "
            f"{summary.held_out:,} are eyes-off: they are held out until the final run."
        )
    if (repeats := summary.repeats) and not summary.errors:
        yield (
            f"The accuracy is the mean over {len(repeats.accuracies)} seeds, which gave "
            f"{', '.join(f'{accuracy:.1%}' for accuracy in repeats.accuracies)}. "
            f"Their standard deviation is {repeats.standard_deviation * 100:.1f} points."
        )
    if summary.unanswered:
        yield f"{counted(summary.unanswered, 'question')} got no readable answer or met a refusal, and scored zero."
    for question in summary.refused[:_NAMED]:
        yield f"Refused by the provider, and scored zero: {shorten(question, 100)}"
    if copies := summary.near_copies:
        others = summary.without_near_copies
        yield (
            f"The pool has a near-copy of {counted(len(copies), 'question')}, whose demo may give the answer away. "
            + (f"Accuracy on the others is {others}. " if others and not summary.errors else "")
            + f"The first is: {shorten(copies[0].question, 100)}"
        )
    if summary.short_of_demos:
        yield f"The pool ran short for {counted(summary.short_of_demos, 'question')}, which got fewer than k demos."
    for question in summary.left_out[:_NAMED]:
        yield f"Training question {question}"
    if summary.spoiled_ballots or summary.truncated_ballots:
        yield (
            f"Of {counted(summary.ballots, 'ballot')}, {summary.spoiled_ballots:,} held no readable answer, and "
            f"{summary.truncated_ballots:,} reached max_tokens."
        )
    if summary.ballots_without_probabilities:
        yield (
            f"Of {counted(summary.ballots, 'ballot')}, {summary.ballots_without_probabilities:,} had no usable "
            "probabilities. In a soft vote, such a ballot gives its whole weight to its answer."
        )
    if calibrated := summary.calibrated:
        promises = (
            f"Calibrated to keep error under {promise['max_error']:.1%} with probability {promise['probability']:.1%}. "
            for voting in summary.settings["voting"]
            if (promise := voting["calibration"])
        )
        error = "" if calibrated.error is None else f", with {calibrated.error:.1%} error"
        yield f"{''.join(promises)}It answered {calibrated.coverage:.1%}{error}, and abstained on the rest."


def subset_sections(summary: Summary) -> Iterator[Section]:
    def table(file: str, heading: str, estimates: Mapping[str, Estimate]) -> DataTable:
        return _accuracy_table(file, heading, estimates, "" if summary.errors else f"Accuracy by {heading}")

    if len(summary.parts) > 1:
        meaning = Text(
            "The eyes-on questions could be looked at during tuning, and the eyes-off ones were held out until this "
            "run. A much lower accuracy on those would suggest that the tuning fitted the questions it saw.",
            ["eyes-on", "eyes-off"],
        )
        yield Section("Eyes-on against eyes-off", [meaning, table("table-parts", "part", summary.parts)], "Eyes-off")
    for number, (column, estimates) in enumerate(summary.by.items(), 1):
        yield Section(f"Accuracy by {column}", [table(f"table-by-{number}", column, estimates)], f"By {column}")


def _accuracy_table(file: str, heading: str, estimates: Mapping[str, Estimate], title: str = "") -> DataTable:
    rows = [(DataCell(name), count_cell(figure.questions), accuracy_cell(figure)) for name, figure in estimates.items()]
    return DataTable(file, (heading, "Questions", "Accuracy (95% interval)"), rows, title)


def cost_section(summary: Summary) -> Section:
    def row(name: DataCell, usage: Usage) -> Sequence[DataCell]:
        counts = (usage.calls, usage.fresh_tokens, usage.cached_tokens, usage.output_tokens)
        return name, *map(count_cell, counts), money_cell(usage.dollars)

    cost, is_ablation = summary.cost, summary.kind == "ablation"
    rows = [row(DataCell("Answering with the whole program" if is_ablation else "Answering"), cost.configuration)]
    if len(cost.by_model) > 1:
        rows += [row(DataCell(model, tone="part"), usage) for model, usage in cost.by_model.items()]
    if is_ablation:
        others = cost.total - cost.compile - cost.metric - cost.configuration
        rows.append(row(DataCell("The other configurations"), others))
    if cost.metric.calls:
        rows.append(row(DataCell("The metric's own calls"), cost.metric))
    if cost.total != cost.configuration:
        rows += [row(DataCell("Writing the demos"), cost.compile), row(DataCell("Total", tone="total"), cost.total)]
    words = (
        "Input and output are in tokens. Cached input is the part of a prompt that the provider had seen before, and "
        "charged less for. A stored reply counts at what it first cost, so running again does not change these figures."
    )
    if cost.total.hidden_tokens:
        words += f" Of the output, {cost.total.hidden_tokens:,} tokens were hidden thinking."
    if cost.configuration.dollars:
        rate = 1000 * cost.configuration.dollars / summary.questions / summary.sample.repeats
        words += f" At this rate, answering 1,000 questions costs {dollars(rate)}."
    columns = ("Work", "Calls", "Fresh input", "Cached input", "Output", "Cost")
    table = DataTable("table-cost", columns, rows, "What it cost in all")
    return Section("Cost", [table, Text(words, ["Cached input"], "aside")])


def vote_section(summary: Summary, *, selects_several: bool) -> Section:
    blocks = chain(_ballots(summary), _tallies(summary, selects_several), _coverage(summary))
    return Section("The votes", [*blocks, *_positions(summary.position_bias)], "Votes")


def _ballots(summary: Summary) -> Iterator[Block]:
    if summary.kind == "ablation":
        yield Text("From here on, this page is about the whole program. Each other run has its own.", style="note")
    yield Text(
        "A ballot is one answer from a model, and a question's ballots vote on its answer. This run cast "
        + counted(summary.ballots, "ballot")
        + ("." if summary.spoiled_ballots else ", and every one could be read."),
        ["ballot"],
    )
    for number, term, meaning in (
        (summary.spoiled_ballots, "spoiled", "No answer could be read from the ballot, so it did not vote."),
        (summary.retried_ballots, "retried", "The first reply held no answer, so the model was tried again."),
        (summary.asked_ballots, "asked for a letter", "The reply stated no clear answer, so a follow-up turn asked."),
        (summary.forced_ballots, "forced", "A local model gave no answer, and was made to state one."),
        (summary.truncated_ballots, "cut off", "The reply reached the limit on tokens."),
    ):
        if number:
            yield Text(f"{number:,} {'was' if number == 1 else 'were'} {term}. {meaning}", [term], "item")


def _tallies(summary: Summary, selects_several: bool) -> Iterator[Block]:
    if len(summary.by_tally) < 2:
        return
    heading, meaning = (
        "tally",
        "A tally of 3-1 means that three ballots chose the winning answer and one chose another.",
    )
    if next(iter(summary.by_tally)).startswith("margin"):
        heading, meaning = "margin", f"The tallies are grouped by margin, which is {_MARGIN}."
    elif selects_several:
        meaning = (
            "Each option is voted on by itself. A tally of 3-1 means that on the question's closest option, three "
            "ballots went one way and one went the other."
        )
    yield Text("Accuracy by vote tally", style="heading")
    yield Text(meaning, [heading])
    # A spreadsheet would read 3-1 as a date, and leaves "tally 3-1" alone.
    estimates = {f"{heading} {name.removeprefix('margin ')}": figure for name, figure in summary.by_tally.items()}
    yield _accuracy_table("table-tallies", "Vote", estimates)


def _coverage(summary: Summary) -> Iterator[Block]:
    curve = summary.coverage
    if len(curve) < 2:
        return
    yield Text("Coverage against error", style="heading")
    yield Text(
        "A program could answer only when the vote is clear, and leave the rest to a person. Coverage is the share of "
        f"questions that it would then answer. The margin is {_MARGIN}.",
        ["Coverage", "margin"],
    )
    places = sorted({round(step * (len(curve) - 1) / (_COVERAGE_ROWS - 1)) for step in range(_COVERAGE_ROWS)})
    rows = [[*map(share_cell, (curve[at].margin, curve[at].coverage, curve[at].error))] for at in places]
    yield DataTable("table-coverage", ("Margin of at least", "Coverage", "Error"), rows)
    if summary.questions >= _CHART_FROM_QUESTIONS and len(curve) >= _CHART_FROM_POINTS:
        yield coverage_chart(summary)


def coverage_chart(summary: Summary) -> charts.Chart:
    curve = summary.coverage
    return charts.error_against_coverage([point.coverage for point in curve], [point.error for point in curve])


def _positions(bias: PositionBias | None) -> Iterator[Block]:
    if not (bias and bias.positions):
        return
    first = counted(bias.ballots_a_question, "ballot") if bias.ballots_a_question > 1 else "ballot"
    yield Text("Position bias", style="heading")
    yield Text(
        "A model with no bias chooses each position about as often as the key, the answer marked as right, is shown "
        f"there. Later ballots go only to hard questions, so this counts the first {first} of each question, "
        f"{bias.ballots:,} in all. A bar is the share chosen, and its dot the share of keys.",
        ["key"],
    )
    rows = [
        (DataCell(letter), share_cell(shares.chosen), share_cell(shares.right, bar=(0, shares.chosen, shares.right)))
        for letter, shares in bias.positions.items()
    ]
    yield DataTable("table-positions", ("Shown as", "Chosen", "Held the key"), rows)


def settings_section(summary: Summary) -> Section:
    settings = json.dumps({**summary.settings, "versions": summary.versions}, indent=2, ensure_ascii=False)
    return Section("Settings", [Text(settings, ["What reproduces this run"], "folded")])

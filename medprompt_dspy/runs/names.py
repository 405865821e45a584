"""What a run is called, from its settings."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]
ZERO_SHOT, PREDICT, NEAREST_LABEL = "zero-shot", "dspy.Predict", "nearest label"
REASONED_ZERO_SHOT = "zero-shot with reasoning"
_PROGRAMS = {"Predict": PREDICT, "ChainOfThought": "dspy.ChainOfThought", "NearestLabel": NEAREST_LABEL}


def method_of(settings: Settings) -> str:
    """Such as "zero-shot" or "Medprompt k=5, 5 votes". A grid finds its folders by this text, so it must not change."""
    program = _PROGRAMS.get(settings["program"], settings["program"])
    if any(voting.get("voters") for voting in settings["voting"]):
        return f"{program}, tuned"  # Its voters differ in their demos and reasoning.
    demos = [_demos_text(demos) for demos in settings["demos"] if demos["k"]]
    parts = demos + [_votes_text(voting) for voting in settings["voting"] if voting["votes"] > 1]
    if program == "Medprompt" and not demos:
        return ", ".join([REASONED_ZERO_SHOT if settings.get("reasoning") else ZERO_SHOT, *parts])
    if settings.get("reasoning") is False:  # Older folders don't say.
        parts.append("no reasoning")
    return f"{program} {', '.join(parts)}".strip()


def _demos_text(demos: Settings) -> str:
    return f"k={demos['k']} random" if "random_directions" in str(demos["embedder"]) else f"k={demos['k']}"


def _votes_text(voting: Settings) -> str:
    parts = [f"{voting['votes']} votes"]
    if voting.get("lead"):
        parts.append(f"lead {voting['lead']:g}")
    if voting.get("soft"):
        parts.append("soft")
    if voting.get("shuffle") is False:
        parts.append("no shuffle")
    return ", ".join(parts)


def model_of(settings: Settings, among: Sequence[Settings] | None = None) -> str:
    """The run's models, each with the options and the server that set it apart `among` these runs' models.

    By default all its options are given, and among no runs, only its name.
    """
    rivals = None if among is None else [model for run in among for model in _models(run)]
    return " + ".join(dict.fromkeys(_model_text(model, rivals) for model in _models(settings))) or "no model"


def models_apart(runs: Sequence[Settings]) -> list[str]:
    """Each run's model, with only what tells it from others of the same name."""
    return [model_of(run, [other for other in runs if model_of(other, ()) == model_of(run, ())]) for run in runs]


def _models(settings: Settings) -> list[Settings]:
    return [] if settings["program"] == "NearestLabel" else [model for model in settings["models"] if model["name"]]


def _model_text(model: Settings, rivals: Sequence[Settings] | None) -> str:
    marks = [
        f"{option.removeprefix('reasoning_')}={value}"
        for option, value in model["options"].items()
        if option != "service_tier"  # It changes the price, and not the replies.
        if rivals is None or any(rival["options"].get(option) != value for rival in rivals)
    ]
    servers = {rival.get("server") for rival in rivals or () if rival["name"] == model["name"]}
    if len(servers) > 1 and (server := model.get("server")):
        host = server.partition("#")[0]
        shares_host = sum(other.partition("#")[0] == host for other in servers if other) > 1
        marks.append(f"at {server if shares_host else host}")
    return f"{model['name']} ({', '.join(marks)})" if marks else model["name"]


def data_of(settings: Settings, data: str) -> str:
    """A run on examples made in code has no file to go by, so its hash stands in."""
    return data or settings["benchmark"] or f"set {settings['data_hash'][:6]}"


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after each that is already taken."""
    taken: dict[str, None] = {}
    uses: Counter[str] = Counter()
    for name in names:
        free = name
        while free in taken:
            uses[name] += 1
            free = f"{name} ({uses[name] + 1})"
        taken[free] = None
    return list(taken)

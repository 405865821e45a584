"""What a run is called in a table, from its settings."""

from collections.abc import Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]
ZERO_SHOT, PREDICT, NEAREST_LABEL = "zero-shot", "dspy.Predict", "nearest label"
REASONED_ZERO_SHOT = "zero-shot with reasoning"
_PROGRAMS = {"Predict": PREDICT, "ChainOfThought": "dspy.ChainOfThought", "NearestLabel": NEAREST_LABEL}


def method_of(settings: Settings) -> str:
    """Such as "zero-shot" or "Medprompt k=5, 5 votes". Any other program goes by its class."""
    program = _PROGRAMS.get(settings["program"], settings["program"])
    if any(each.get("voters") for each in settings["voting"]):
        return f"{program}, tuned"  # Its voters differ in their demos and reasoning.
    demos = [each for each in settings["demos"] if each["k"]]
    votes = [each for each in settings["voting"] if each["votes"] > 1]
    parts = [f"k={each['k']}" + " random" * ("random_directions" in str(each["embedder"])) for each in demos]
    for each in votes:
        parts += [f"{each['votes']} votes"] + [f"lead {each.get('lead') or 0:g}"] * bool(each.get("lead"))
        parts += ["soft"] * bool(each.get("soft")) + ["no shuffle"] * (each.get("shuffle") is False)
    if program == "Medprompt" and not demos:
        return ", ".join([REASONED_ZERO_SHOT if settings.get("reasoning") else ZERO_SHOT, *parts])
    parts += ["no reasoning"] * (settings.get("reasoning") is False)  # Older folders don't say.
    return f"{program} {', '.join(parts)}".strip()


def model_of(settings: Settings) -> str:
    names = dict.fromkeys(model["name"] for model in settings["models"] if model["name"])
    return " + ".join(names) if names and method_of(settings) != NEAREST_LABEL else "no model"


def models_apart(runs: Sequence[Settings]) -> list[str]:
    """Each run's model, with those of its options, such as the effort, that another run of it set differently."""
    names = [model_of(settings) for settings in runs]
    options = [{key: value for model in each["models"] for key, value in model["options"].items()} for each in runs]
    labels = []
    for name, own in zip(names, options, strict=True):
        others = [each for other, each in zip(names, options, strict=True) if other == name]
        marks = [f"{key}={value}" for key, value in own.items() if any(each.get(key) != value for each in others)]
        labels.append(f"{name} ({', '.join(marks)})" if marks else name)
    return labels


def data_of(settings: Settings, data: str) -> str:
    """A run on examples made in code has no file to go by, so its hash stands in."""
    return data or settings["benchmark"] or f"set {settings['data_hash'][:6]}"

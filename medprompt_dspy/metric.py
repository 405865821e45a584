"""`correct`, the default metric."""

import inspect
from collections.abc import Callable
from typing import Any

import dspy

from medprompt_dspy.answers.kinds import SEVERAL, kind_of, same_value
from medprompt_dspy.retrieval.pool import label_of
from medprompt_dspy.voting.fields import judged

Metric = Callable[..., Any]


def correct(
    example: dspy.Example, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
) -> bool:
    """Whether the prediction gives the example's answer. It works in `dspy.Evaluate` and every optimizer.

    With options, the label may be a letter or an option's text. Otherwise the voted field is compared with its label
    as leniently as votes are compared with each other. With no `answer` and no field named, so is every other
    labelled output. Lists, dicts and Pydantic models are compared part by part, and under `consensus="each"` a list's
    order is ignored.
    """
    if not isinstance(prediction, dspy.Example | dict):
        return False
    field, others, equal, in_any_order = judged(prediction)
    kind = kind_of(
        {"options": example.get("options")}, label := label_of(example, field), prediction[field], equal=equal
    )
    key, answer = kind.key(label), kind.read(prediction[field])
    if in_any_order and isinstance(key, SEVERAL):
        sides = ((key, answer), (answer, key))
        is_right = all(any(kind.same(one, other) for other in those) for ones, those in sides for one in ones)
    elif in_any_order and not equal:
        is_right = same_value(key, answer, in_any_order=True)
    else:
        is_right = kind.same(key, answer)
    return is_right and all(
        same_value(example[name], prediction[name], in_any_order=in_any_order)
        for name in others
        if name in example and "options" not in example
    )


def score_by(metric: Metric, example: dspy.Example, prediction: Any, trace: Any = None) -> float:
    """The metric's result as a number, whether or not it takes a trace. GEPA's return a prediction with a `score`."""
    parameters = inspect.signature(metric).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    required = [parameter for parameter in positional if parameter.default is parameter.empty]
    has_room = len(positional) > 2 or any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    takes_trace = len(required) > 2 or (has_room and trace is not None)
    verdict = metric(example, prediction, trace) if takes_trace else metric(example, prediction)
    return float(verdict) if isinstance(verdict, dspy.Prediction) else float(verdict or 0)

"""A reply as a form for a local model to fill in, so that it can give only valid labels, in the adapter's format."""

import re
from functools import lru_cache
from typing import Any

import dspy

from medprompt_dspy.answers.labels import labels_of, spelling
from medprompt_dspy.calls.prices import message_text
from medprompt_dspy.dspy_compat import name_in_prompt
from medprompt_dspy.prompts.plain import PlainAdapter, fits_plain_prompt

_KNOWN_ADAPTERS = (PlainAdapter, dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter)
_BLANK = "BLANK{}BLANK"


def form_for(adapter: dspy.Adapter, signature: type[dspy.Signature]) -> dict[str, Any] | None:
    """The `texts` around the outputs, and each output's `labels`, of which free text has none.

    None unless there are labels, and every other output is text.
    """
    return _form(type(adapter), signature)  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _form(adapter: type[dspy.Adapter], signature: type[dspy.Signature]) -> dict[str, Any] | None:
    fields = signature.output_fields
    shown = {name if adapter is PlainAdapter else name_in_prompt(signature, name): fields[name] for name in fields}
    labels = {name: labels_of(field) for name, field in shown.items()}
    are_plain = all(labels_of(field) or field.annotation in (str, dspy.Reasoning) for field in fields.values())
    if not (adapter in _KNOWN_ADAPTERS and are_plain and any(labels.values())):
        return None
    if adapter is PlainAdapter and not fits_plain_prompt(signature):
        return None
    as_text = dspy.Signature({"given": (str, dspy.InputField())} | {name: (str, dspy.OutputField()) for name in labels})
    blanks = {name: _BLANK.format(place) for place, name in enumerate(labels)}

    def reply(**values: str) -> str:
        prompt = adapter().format(as_text, [{"given": "-", **blanks, **values}], {"given": "-"})
        return message_text(prompt.messages[1])

    def written(name: str, label: Any) -> str:
        """With whatever the format escapes."""
        before, _, after = empty.partition(blanks[name])
        return reply(**{name: spelling(label)}).removeprefix(before).removesuffix(after)

    try:
        # Some adapters can't read a number that stands for an Enum's member once it is written as text.
        types = {name: (shown[name].annotation if labels[name] else str, dspy.OutputField()) for name in shown}
        filled = reply(**{name: spelling(own[0]) for name, own in labels.items() if own})
        adapter().parse(dspy.Signature(types), filled)
    except dspy.AdapterParseError, ValueError:
        return None
    empty = reply()
    pieces = re.split(_BLANK.format(r"(\d+)"), empty)
    names = [list(labels)[int(place)] for place in pieces[1::2]]
    return {"texts": pieces[::2], "labels": [[written(name, label) for label in labels[name]] for name in names]}

"""A chat model's tokenizer and template: how a chat is written out, and how its thinking is switched and marked."""

import re
from functools import cache, cached_property
from typing import Any

import transformers
from jinja2 import TemplateError

from medprompt_dspy.calls.models import EFFORTS, lacks_effort
from medprompt_dspy.local.loading import THOUGHT_MARKERS, folder_of

TRIAL_CHAT = [{"role": "user", "content": "Which is larger, 17 times 23 or 400?"}]


def missing_closer(text: str) -> str | None:
    """The marker that would end the thought that `text` leaves open."""
    return next((closer for opener, closer in THOUGHT_MARKERS.items() if text.rfind(opener) > text.rfind(closer)), None)


class ChatTemplate:
    """Needs none of the model's weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(name), clean_up_tokenization_spaces=False)
        if not self.tokenizer.chat_template:
            raise ValueError("it has no chat template")
        self._source = self.tokenizer.get_chat_template()
        self.has_switch, self._has_levels = "enable_thinking" in self._source, "reasoning_effort" in self._source
        markers = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._markers = re.compile("|".join(map(re.escape, markers)) or "$^")
        self.opening = cache(self._opening)  # Every request asks, and finding out renders a chat.

    def render(self, chat: list[dict[str, str]], effort: str | None = None) -> str:
        variables: dict[str, Any] = {}
        if effort and self.has_switch:
            variables["enable_thinking"] = effort != "none"
        if effort and self._has_levels and not (effort == "none" and self.has_switch):
            variables["reasoning_effort"] = effort
        chat = [{**turn, "content": self._defused(turn["content"])} for turn in chat]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables)

    def _defused(self, text: str) -> str:
        """A zero-width space keeps text that looks like the template's markers from acting as them."""
        return self._markers.sub(lambda marker: f"{marker[0][0]}\u200b{marker[0][1:]}", text)

    def _opening(self, effort: str | None) -> str:
        """The marker with which the template itself opens the reply's thinking, if it does."""
        prompt = self.render(TRIAL_CHAT, effort).rstrip()
        return next(filter(prompt.endswith, THOUGHT_MARKERS), "")

    @cached_property
    def efforts(self) -> list[str]:
        return list(filter(self._honours, EFFORTS))

    @property
    def can_think(self) -> bool:
        return self.efforts != ["none"]

    def require_effort(self, effort: str | None) -> None:
        if effort is not None and effort not in self.efforts:
            raise lacks_effort(self.name, effort, self.efforts)

    def _honours(self, effort: str) -> bool:
        try:
            opens_thought = bool(self.opening(effort))
        except TemplateError:
            return False
        is_named = f"'{effort}'" in self._source or f'"{effort}"' in self._source
        if effort == "none":
            return not opens_thought and (self.has_switch or is_named or not self._has_levels)
        return (is_named or effort in ("low", "medium", "high")) if self._has_levels else self.has_switch

"""From `--model` and the options beside it to DSPy models and an embedder."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import click
import dspy

import medprompt_dspy as mp
from medprompt_dspy.calls.models import Facts, facts_of, is_open_weights, require_effort, route_of
from medprompt_dspy.support.text import printable

_LOCAL = "local/"
_THROUGH_LITELLM = ("azure_ai/", "bedrock/", "vertex_ai/", "litellm_proxy/", "databricks/", "mistral/")
# LM Studio speaks OpenAI's chat API, and knows its models without this prefix of LiteLLM's.
_LM_STUDIO = re.compile(r"^lm[_-]studio/")
_OWN_OPTION = re.compile(r",\s*(?=[\w-]+=|(?:force-answer|flex)(?:,|$))")
_FLEX_TIMEOUT = 900
_TAKEN_BY = {
    "api_base": "a model that isn't local/",
    "effort": "a reasoning model",
    "flex": "one of OpenAI's models",
    "force_answer": "a local/ model",
}
SHARED = (*_TAKEN_BY, "temperature", "max_tokens")


class Choice:
    """One `--model NAME,KEY=VALUE`. It gets each shared option that it can take, unless it has a value of its own."""

    def __init__(self, text: str, shared: Mapping[str, Any]) -> None:
        self.name, *pairs = _OWN_OPTION.split(text)
        if not self.name or ("," in self.name and not os.path.isdir(self.name.removeprefix(_LOCAL))):
            raise click.UsageError(
                f"Write a model as NAME or NAME,KEY=VALUE, with one --model for each, not {self.name!r}."
            )
        self.is_local = self.name.startswith(_LOCAL)
        parts = (pair.partition("=") for pair in pairs)
        self.own = {key.replace("-", "_"): value_of(value) if equals else True for key, equals, value in parts}
        self.shared = {key: value for key, value in shared.items() if key not in self.own and self._takes(key)}
        self.options = {key: value for key, value in (self.shared | self.own).items() if value != ""}

    def _takes(self, option: str) -> bool:
        if self.is_local and option == "effort":
            return mp.local_lm(self.name.removeprefix(_LOCAL)).engine.template.can_think
        if self.is_local or option == "force_answer":
            return option not in _TAKEN_BY or (self.is_local and option == "force_answer")
        # A model that DSPy's table lacks may take anything.
        if option == "effort":
            return self._facts.maker is None or self._facts.can_think
        return option != "flex" or self._facts.maker in (None, "openai", "azure")

    @property
    def _facts(self) -> Facts:
        return facts_of(route_of(dspy.LM(self.name)))

    @property
    def provider(self) -> str | None:
        """The provider that the name starts with. None if it is only a server's own name for its model."""
        route, (prefix, _, rest) = route_of(dspy.LM(self.name, model_type="chat")), self.name.partition("/")
        is_named = (route.provider and rest == route.model) or self.name.startswith(_THROUGH_LITELLM)
        is_keyless = route.provider == "vllm" or (route.speaks_openai and is_open_weights(self.name))
        return prefix if is_named and not is_keyless else None

    def lm(self, prices: Mapping[str, dict[str, float]]) -> dspy.LM:
        lm = self._lm(dict(self.options))
        try:
            require_effort(lm)
        except dspy.LMUnsupportedFeatureError as error:
            raise click.UsageError(printable(str(error))) from error
        if price := prices.get(self.name) or prices.get(lm.model):
            mp.set_price(lm.model, **price)
        return lm

    def _lm(self, options: dict[str, Any]) -> dspy.LM:
        for key, takers in _TAKEN_BY.items():
            if key != "effort" and options.get(key) and self.is_local != (key == "force_answer"):
                raise click.UsageError(f"{key.replace('_', '-')} needs {takers}, and {self.name} isn't one.")
        effort, flex, forces = (options.pop(key, None) for key in ("effort", "flex", "force_answer"))
        options = ({"reasoning_effort": effort} if effort else {}) | options
        if self.is_local:
            return mp.local_lm(self.name.removeprefix(_LOCAL), force_answer=bool(forces), **options)
        options = ({"service_tier": "flex", "timeout": _FLEX_TIMEOUT} if flex else {}) | options
        name = self.name
        if "api_base" not in options:
            return dspy.LM(name, **options)
        if not self.provider:
            # Speak OpenAI's chat API, with nobody's key.
            name = f"hosted_vllm/{_LM_STUDIO.sub('', name.removeprefix('hosted_vllm/'))}"
        elif route_of(dspy.LM(name, model_type="chat")).speaks_openai and not os.environ.get("OPENAI_API_KEY"):
            options.setdefault("api_key", "none")
        return dspy.LM(name, **{"model_type": "chat", **options})


def check_shared(choices: Sequence[Choice], shared: Mapping[str, Any]) -> list[str]:
    """Refuse a shared option that does nothing, or is unsafe. Returns a note on each that some model went without."""
    notes = []
    for key in filter(shared.__contains__, _TAKEN_BY):
        flag = key.replace("_", "-")
        without = [choice.name for choice in choices if key not in choice.shared and key not in choice.own]
        if without and len(without) == len(choices):
            raise click.UsageError(f"--{flag} needs {_TAKEN_BY[key]}.")
        if without:
            notes.append(f"--{flag} doesn't apply to {', '.join(without)}.")
    served = {choice.provider: choice.name for choice in choices if "api_base" in choice.shared}
    if len(served) > 1:
        raise click.UsageError(
            f"--api-base would send {' and '.join(served.values())} to one server, with any provider's key. "
            "Give the address only to the models that are there, as in --model NAME,api-base=URL."
        )
    if "api_key" in shared:
        keyed = [choice for choice in choices if "api_key" in choice.shared and not choice.is_local]
        if len({choice.options.get("api_base") or choice.provider for choice in keyed}) > 1:
            raise click.UsageError(
                "--lm-option api_key would send one key to several servers. Write --model NAME,api_key=KEY instead."
            )
    return notes


def embedder_of(name: str | None, api_base: str | None, prices: Mapping[str, dict[str, float]], *, served: bool) -> Any:
    """`served` says that a model is on a server of the user's, who may want no text to go elsewhere."""
    if not name:
        if api_base:
            raise click.UsageError("--embedder-api-base needs --embedder.")
        return None
    if name.startswith(_LOCAL):
        if api_base:
            raise click.UsageError("A local/ embedder runs in this process, so it takes no --embedder-api-base.")
        return name
    if name in prices:
        for spelling in (name, f"openai/{name}"):
            mp.set_price(spelling, **prices[name])
    if not api_base:
        if served:
            raise click.UsageError(
                "With --api-base, text goes only where you say: name the embedder's with --embedder-api-base."
            )
        return name
    # As with --model, only an openai/ name is sent OpenAI's key.
    has_key = name.startswith("azure/") or (name.startswith("openai/") and os.environ.get("OPENAI_API_KEY"))
    name = name if name.startswith(("openai/", "azure/")) else f"openai/{_LM_STUDIO.sub('', name)}"
    return dspy.Embedder(name, api_base=api_base, max_retries=6, **({} if has_key else {"api_key": "none"}))


def value_of(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text

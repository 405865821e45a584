"""`local_lm`: a Hugging Face chat model in this process, as a DSPy engine."""

import asyncio
import gc
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy
from dspy import lm15

from medprompt_dspy.calls.context import ROLLOUT
from medprompt_dspy.calls.models import effort_in, lacks_effort
from medprompt_dspy.local.loading import LOADING, WEIGHTS, folder_of, folder_revision, knows_of_thinking, require_extra
from medprompt_dspy.support.digests import digest

if TYPE_CHECKING:
    from medprompt_dspy.local.model import LocalModel
    from medprompt_dspy.local.template import ChatTemplate

_DEFAULT_MAX_TOKENS = 256
_DIRECT_TOKENS = 4
_ON_THE_HUB = digest([])[:8]  # The revision that stored replies know a hub model by.


def local_lm(
    name: str,
    *,
    force_answer: bool = False,
    temperature: float = 0.0,
    max_tokens: int = _DEFAULT_MAX_TOKENS,
    dtype: str | None = None,
    device: str | None = None,
    **lm_options: Any,
) -> dspy.LM:
    """A `dspy.LM` that runs a Hugging Face chat model here, on a GPU if there is one. It loads on first use.

    Replies are written together, and prompts share what they have in common, as far as the free memory allows.
    A direct ballot is `forced` if the valid letters hold under half of the probability.

    Args:
        name: A name on the hub, or a folder.
        force_answer: Continue a multiple-choice reply that states no answer with the answer cue, over the valid
            letters. Such ballots are marked `forced`.
        temperature: Zero decodes greedily.
        max_tokens: The longest reply.
        dtype: By default the model's own on a GPU, bfloat16 on a processor that has it, and otherwise float32. In 16
            bits, rounding can make a reply depend on which others were written with it.
        device: Such as "cpu", "cuda:1" or "mps".
        **lm_options: Passed to `dspy.LM`, such as `cache`, `top_p`, `top_k`, `seed`, `stop` or `logprobs`.
            A `reasoning_effort` of "none" turns the chat template's `enable_thinking` off, and any other turns it on.

    Example:
        >>> dspy.configure(lm=mp.local_lm("HuggingFaceTB/SmolLM2-135M-Instruct", force_answer=True))
    """
    require_extra("torch", "transformers")
    engine = LocalEngine(name, force_answer, dtype, device)
    options = {"temperature": temperature, "max_tokens": max_tokens, "num_retries": 0, **lm_options}
    return dspy.LM(f"local/{name}", engine=engine, async_engine=AsyncLocalEngine(engine), **options)


def bytes_to_download(lm: dspy.LM) -> int:
    """The size of a local model's weights, or zero if they are here."""
    from huggingface_hub import HfApi

    with _loading(name := lm.engine.name):
        if lm.engine.revision or any(Path(folder_of(name)).glob(WEIGHTS)):
            return 0
        files = HfApi().model_info(name, files_metadata=True).siblings or ()
    return sum(file.size or 0 for file in files if fnmatch(file.rfilename, WEIGHTS))


def unload_models() -> None:
    """Free the memory of every chat model. One that is used again loads again."""
    _model.cache_clear()
    gc.collect()


class LocalEngine:
    """Holds only settings, so that it copies and pickles at no cost.

    A request's `config.extensions` may hold one of these:
    - `"direct": {"letters": n}` asks for a reply such as "[B]", with the log-probabilities of all n letters.
    - `"form": {"texts": [...], "labels": [...]}` asks for those texts, and between each two one of a list of labels,
      with the log-probabilities of all. Where a list is empty, the model writes freely.
    - `"force_answer": {"options": [...], "question": "...", "several": False}` closes a reply that states no answer.
    """

    runs_in_process = True

    def __init__(self, name: str, force_answer: bool, dtype: str | None, device: str | None) -> None:
        self.name, self.force_answer, self.dtype, self.device = name, force_answer, dtype, device
        self.revision = folder_revision(name)
        self.settings = {"force_answer": force_answer, "dtype": dtype}
        if self.revision:
            self.settings["weights"] = self.revision

    @property
    def identity(self) -> str:
        return _identity(self.name, self.dtype, self.revision)

    @property
    def template(self) -> ChatTemplate:
        with LOADING:
            return _template(self.name, self.revision)

    def complete(self, request: lm15.Request) -> lm15.Response:
        config, chat = request.config, _chat(request)
        with LOADING:
            model = _model(self.name, self.dtype, self.device, self.revision)
        effort, asked = effort_in(config), config.extensions or {}
        is_direct = "direct" in asked or ("form" in asked and all(asked["form"]["labels"]))
        model.template.require_effort(effort)
        if effort == "none" and model.thinks(effort):
            raise lacks_effort(self.name, effort, [])
        if effort is None and is_direct and "none" in model.template.efforts:
            effort = "none"
        prompt = model.encode(chat, effort)
        seed = _seed(chat) if config.seed is None else config.seed
        is_scored = "direct" in asked or "form" in asked
        thinks = is_scored and model.thinks(effort)
        limit = _DIRECT_TOKENS if is_direct and not thinks else config.max_tokens or _DEFAULT_MAX_TOKENS
        if len(prompt) + limit > model.context_length:
            raise lm15.ContextLengthError(
                f"{len(prompt):,} prompt tokens and {limit:,} for the reply exceed {model.context_length:,}."
            )
        # This imports PyTorch, which takes seconds that a run from stored replies shouldn't spend.
        from medprompt_dspy.local.decoding import Request

        work = Request(model, prompt, model.template.opening(effort), config, limit, seed)
        reply, reused = model.scheduler.run(work.scored(thinks=thinks) if is_scored else work.free())
        scored = config.logprobs is not None or is_scored
        text = reply.text if reply.text.strip() else "(no reply)"
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(text),
            finish_reason="length" if reply.truncated else "stop",
            usage=lm15.Usage(
                input_tokens=len(prompt), output_tokens=reply.tokens, cache_read_tokens=min(reused, len(prompt))
            ),
            logprobs=reply.logprobs if scored else None,
            logprobs_complete=not scored or "".join(logprob.token for logprob in reply.logprobs) == text,
            provider_data={"forced": reply.forced},
        )

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        """The whole reply as one chunk."""
        return lm15.response_to_events(self.complete(request))


class AsyncLocalEngine:
    def __init__(self, engine: LocalEngine) -> None:
        self.engine = engine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        return await asyncio.to_thread(self.engine.complete, request)

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        for event in lm15.response_to_events(await self.complete(request)):
            yield event


@cache
def _identity(name: str, dtype: str | None, revision: str | None) -> str:
    """What stored replies know the model by. Those of a thinking model, from before its switch was used, are void."""
    with _loading(name):
        switched = ["switched"] if knows_of_thinking(name) else []
    return digest(dtype, revision or _ON_THE_HUB, *switched)


@cache
def _model(name: str, dtype: str | None, device: str | None, revision: str | None) -> LocalModel:
    from medprompt_dspy.local.model import LocalModel

    template = _template(name, revision)
    with _loading(name):
        return LocalModel(template, dtype, device)


@cache
def _template(name: str, revision: str | None) -> ChatTemplate:
    from medprompt_dspy.local.template import ChatTemplate

    with _loading(name):
        return ChatTemplate(name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise dspy.LMUnsupportedModelError(f"The model can't be loaded: {error}", model=name) from error


def _chat(request: lm15.Request) -> list[dict[str, str]]:
    chat = [{"role": "system", "content": _text(request.system)}] if request.system else []
    return chat + [{"role": message.role, "content": _text(message.parts)} for message in request.messages]


def _text(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    for part in parts:
        if part.type not in ("text", "thinking", "refusal"):
            raise lm15.UnsupportedFeatureError(
                f"local_lm reads only text, and this request has a part of the type {part.type!r}. "
                "Use a hosted or served model that takes it."
            )
    return "".join(part.text for part in parts)


def _seed(chat: list[dict[str, str]]) -> int:
    """A ballot draws the same sample in every run. A call outside a vote draws a new one."""
    rollout = ROLLOUT.get().key
    return int(digest(chat, rollout)[:8], 16) if rollout else secrets.randbits(32)

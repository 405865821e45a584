"""The parts of DSPy 3.5 that we need and it doesn't export. Check this package when the pin moves."""

import copy
from typing import Any

import dspy
from dspy._vendor.lm15.providers.base import HttpResponse
from dspy._vendor.lm15.serde import request_to_dict, response_from_dict, response_to_dict
from dspy.adapters.base import _candidate_calls as candidate_calls
from dspy.adapters.utils import parse_value
from dspy.clients.backend_selection import CLIENT_KEYS, select_backend
from dspy.clients.call_result import CallResult, combine, response_text
from dspy.clients.costs import estimate_cost
from dspy.clients.embedding import _embedding_client, _response_embeddings
from dspy.clients.engines.streaming import EngineChunk
from dspy.clients.errors import error_boundary, wrap_error
from dspy.clients.execution import PreparedCall
from dspy.clients.model_metadata import _load as model_table
from dspy.clients.model_metadata import model_info
from dspy.clients.requests import build_request, generation_options
from dspy.dsp.utils.settings import thread_local_overrides as overrides
from dspy.predict.parameter import Parameter
from dspy.utils.saving import get_dependency_versions


class NeverCompiled(dspy.Module):
    """Optimizers mark a module compiled, and a nested one is then left out of saved files, pool and all."""

    _compiled = property(lambda self: False, lambda self, value: None)


def unmark_compiled(module: dspy.Module) -> None:
    module._compiled = False


def marks_inputs(example: Any) -> bool:
    return getattr(example, "_input_keys", None) is not None


def caches_replies(lm: dspy.BaseLM) -> bool:
    return bool(lm.cache and getattr(lm, "_cache_responses", True))


def is_extra_completion(rollout_id: Any) -> bool:
    """Whether a call is one of those after the first that `n` asks for."""
    return isinstance(rollout_id, tuple) and rollout_id[:1] == ("dspy.adapter.candidate",) and bool(rollout_id[-1])


def name_in_prompt(signature: type[dspy.Signature], output: str) -> str:
    """`dspy.ChainOfThought` calls its reasoning a plan there."""
    return dspy.Reasoning._fallback_field_name(signature, output)


def traced(predictor: dspy.Predict, outputs: dict[str, Any], signature: Any, inputs: dict[str, Any]) -> dspy.Prediction:
    return predictor._forward_postprocess([outputs], signature, inputs)


def with_fields(prediction: dspy.Prediction, **fields: Any) -> dspy.Prediction:
    """A copy that keeps the completions and usage, which `Prediction.copy` loses."""
    copied = copy.copy(prediction)
    copied._store = {**prediction._store, **fields}
    return copied


def hosted_embeddings(embedder: dspy.Embedder, texts: list[str]) -> tuple[list[Any], int | None]:
    """One request's vectors, and the token count that `dspy.Embedder` throws away."""
    _, _, options, _ = embedder._preprocess(texts)
    with _embedding_client(embedder.model, options) as client:
        response = client.embeddings.create(model=embedder.model.split("/", 1)[-1], input=texts, **options)
    return _response_embeddings(response), response.usage and response.usage.prompt_tokens

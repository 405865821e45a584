"""The parts of DSPy 3.5 that we need and it doesn't export. Check this file when the pin moves."""

from dspy._vendor.lm15.providers.base import HttpResponse
from dspy._vendor.lm15.providers.openai import openai_model_has_cache_options
from dspy._vendor.lm15.serde import request_to_dict, response_from_dict, response_to_dict
from dspy.adapters.base import _candidate_calls as candidate_calls
from dspy.adapters.utils import parse_value
from dspy.clients.backend_selection import CLIENT_KEYS, select_backend
from dspy.clients.call_result import CallResult, response_text
from dspy.clients.costs import estimate_cost
from dspy.clients.errors import error_boundary, wrap_error
from dspy.clients.requests import build_request, generation_options

__all__ = [
    "CLIENT_KEYS",
    "CallResult",
    "HttpResponse",
    "build_request",
    "candidate_calls",
    "error_boundary",
    "estimate_cost",
    "generation_options",
    "openai_model_has_cache_options",
    "parse_value",
    "request_to_dict",
    "response_from_dict",
    "response_text",
    "response_to_dict",
    "select_backend",
    "wrap_error",
]

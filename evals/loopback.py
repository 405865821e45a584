"""A simulated model server on loopback, for tests and benchmarks. It measures calls and cost, never accuracy."""

import json
import re
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from evals.payloads import Cut, events, payload
from evals.vision import as_filler, pictures_in, refusal

CHARS_PER_TOKEN = 4
CACHED_FROM_TOKENS = 1_024
CACHE_BLOCK_TOKENS = 128
_TOKEN_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens")


@dataclass
class Call:
    path: str
    body: dict[str, Any]
    headers: dict[str, str]
    system: str
    turns: list[str]
    tokens: tuple[int, int, int] = (0, 0, 0)  # Fresh, cached and output, once answered.
    written: int = 0  # The fresh tokens that were written to the cache at a premium.
    thinking: str = ""  # A model may set these two, and the reply then carries them.
    logprobs: list[tuple[str, dict[str, float]]] | None = None  # Each token, with the likeliest in its place.

    @property
    def prompt(self) -> str:
        return "\n".join([self.system, *self.turns])

    @property
    def options(self) -> dict[str, str]:
        return dict(re.findall(r"^([A-Z]{1,2})\. (.*)$", self.question, re.MULTILINE))

    @property
    def follows_up(self) -> bool:
        return "[none]" in self.turns[-1]

    @property
    def question(self) -> str:
        return self.turns[-3 if self.follows_up else -1]

    def formatted(self, answer: str, reasoning: str) -> str:
        """A reply in whichever adapter's format the prompt asks for. Every output but the reasoning is `answer`."""
        if self.follows_up:
            return f"[{answer}]"
        listed = re.search(r"Your output fields are:\n((?:\d+\. .*\n?)+)", self.system)
        if not listed:
            letter = f"[{answer}]" if self.options else answer
            return f"{reasoning}\nTherefore, the answer is {letter}." if "step by step" in self.system else letter
        names = re.findall(r"^\d+\. `(\w+)`", listed[1], re.MULTILINE)
        values = {name: reasoning if name in ("reasoning", "plan") else answer for name in names}
        if "JSON" in self.turns[-1].partition("Respond with")[2]:
            return json.dumps(values)
        if "[[ ##" in self.system:
            return (
                "".join(f"[[ ## {name} ## ]]\n{value}\n\n" for name, value in values.items()) + "[[ ## completed ## ]]"
            )
        return "\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in values.items())


class Fault(Exception):
    """Raise from a model to answer with an error or any other body, or with status 0 to reset the connection."""

    def __init__(
        self, status: int, message: str = "Simulated fault", code: str | None = None, body: Any = None
    ) -> None:
        self.status, self.body = status, body or {"error": {"message": message, "code": code, "type": code}}
        self.retry_after: str | None = None if body else "0"


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


class Loopback:
    """Speaks OpenAI's chat, Responses and embeddings APIs and Anthropic's, with each one's prefix cache."""

    def __init__(self, model: Callable[[Call], str], embed: Callable[[list[str]], Any] | None = None) -> None:
        self.model, self.embed = model, embed
        self.calls: list[Call] = []
        self.embedded: list[str] = []
        self.obeys_limits = False  # Whether a reply is cut at the request's token limit.
        self.context_tokens = 10**9  # A longer prompt is cut and answered anyway, as by Ollama.
        self.most_in_flight = self._in_flight = 0
        self._prefixes: set[int] = set()
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"owner": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    def reset(self) -> None:
        self.calls, self._prefixes, self.most_in_flight = [], set(), 0

    def route(self, method: str, path: str, raw: bytes, headers: dict[str, str]) -> Any:
        body = json.loads(raw)
        if path.endswith("/embeddings") and self.embed:
            self.embedded += body["input"]
            rows = enumerate(self.embed(body["input"]))
            data = [{"index": index, "embedding": list(map(float, row))} for index, row in rows]
            return {"data": data, "usage": {"prompt_tokens": sum(map(len, body["input"])) // CHARS_PER_TOKEN}}
        return self.complete(path, body, headers)

    def complete(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        messages = body.get("messages") or body.get("input") or body["contents"]
        turns = [(each["role"], _text(each.get("content") or each.get("parts"))) for each in messages]
        system = _text(body.get("instructions") or body.get("system")) or dict(turns).get("system", "")
        call = Call(path, body, headers, system, [text for role, text in turns if role != "system"])
        model = body.get("model", "")
        pictures = [pictures_in(message) for message in messages if message["role"] != "system"]
        if problem := refusal(model, [picture for some in pictures for picture in some]):
            raise Fault(400, problem, "invalid_request_error")
        billed = [system]
        billed += [
            as_filler(model, some, CHARS_PER_TOKEN) + text for some, text in zip(pictures, call.turns, strict=True)
        ]
        prompt, has_premium = "\n".join(billed), _charges_for_writes(call)
        prefixes = {end: hash((model, prompt[:end])) for end in _cache_points(call, messages, billed)}
        with self._lock:
            self.calls.append(call)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            cached = max((end for end, key in prefixes.items() if key in self._prefixes), default=0) // CHARS_PER_TOKEN
        try:
            reply = self.model(call)
        finally:
            with self._lock:
                self._in_flight -= 1
        limit = next((body[name] for name in _TOKEN_LIMITS if name in body), None) if self.obeys_limits else None
        if limit and len(reply) > limit * CHARS_PER_TOKEN:
            reply = Cut(reply[: limit * CHARS_PER_TOKEN - 1])
        # A prefix is usable only once a first reply is out.
        self._prefixes.update(prefixes.values())
        read = min(len(prompt) // CHARS_PER_TOKEN, self.context_tokens)
        call.tokens = read - min(read, cached), min(read, cached), len(call.thinking + reply) // CHARS_PER_TOKEN + 1
        call.written = (max(prefixes, default=0) // CHARS_PER_TOKEN - cached) * has_premium
        whole = {"id": "simulated", "model": body["model"], **payload(call, reply)}
        return events(call, whole, reply) if body.get("stream") else whole


def _charges_for_writes(call: Call) -> bool:
    return bool(re.match(r"gpt-(5\.6|6)|claude", call.body.get("model", "")))


def _cache_points(call: Call, messages: list[dict[str, Any]], billed: list[str]) -> list[int]:
    """The lengths at which this prompt is cached: every block, or for newer models only at a mark."""
    shortest = CACHED_FROM_TOKENS * CHARS_PER_TOKEN
    if not _charges_for_writes(call):
        return list(range(shortest, len("\n".join(billed)), CACHE_BLOCK_TOKENS * CHARS_PER_TOKEN))
    marked = [bool(re.search(r"cache_control|cache_breakpoint", str(each))) for each in messages[-len(call.turns) :]]
    # Unless it is told not to, OpenAI puts a mark of its own at the end.
    marked[-1] |= not (call.path.endswith("/messages") or "prompt_cache_options" in call.body)
    ends = (len("\n".join(billed[: at + 2])) for at, mark in enumerate(marked) if mark)
    return [end for end in ends if end >= shortest]


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is part of what is simulated."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    owner: Loopback

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        retry_after = None
        try:
            status, result = 200, self.owner.route(self.command, self.path, raw, dict(self.headers))
        except Fault as fault:
            status, result, retry_after = fault.status, fault.body, fault.retry_after
        except Exception as error:
            status, result = 400, {"error": {"message": f"The simulated model failed: {error!r}"}}
        if not status:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None: ...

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

CHARS_PER_TOKEN = 4
CACHED_FROM_TOKENS = 1_024
CACHE_BLOCK_TOKENS = 128


@dataclass
class Call:
    path: str
    body: dict[str, Any]
    headers: dict[str, str]
    system: str
    turns: list[str]
    tokens: tuple[int, int, int] = (0, 0, 0)  # Fresh, cached and output, once answered.

    @property
    def prompt(self) -> str:
        return "\n".join([self.system, *self.turns])

    @property
    def options(self) -> dict[str, str]:
        return dict(re.findall(r"^([A-Z]{1,2})\. (.*)$", self.turns[-1], re.MULTILINE))

    def formatted(self, answer: str, reasoning: str) -> str:
        """A reply in whichever adapter's format the prompt asks for. Every output but the reasoning is `answer`."""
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


class Cut(str):
    """A reply that hit the token limit."""


class Fault(Exception):
    """Raise from a model to answer with an HTTP error, or with status 0 to reset the connection."""

    def __init__(self, status: int, message: str = "Simulated fault", code: str | None = None) -> None:
        self.status, self.body = status, {"error": {"message": message, "code": code, "type": code}}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


class Loopback:
    """Speaks OpenAI's chat, Responses and embeddings APIs and Anthropic's, with a prefix cache."""

    def __init__(self, model: Callable[[Call], str], embed: Callable[[list[str]], Any] | None = None) -> None:
        self.model, self.embed = model, embed
        self.calls: list[Call] = []
        self.embedded: list[str] = []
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
            return {"data": [{"index": index, "embedding": list(map(float, row))} for index, row in rows]}
        return self.complete(path, body, headers)

    def complete(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        turns = [(each["role"], _text(each["content"])) for each in body.get("messages") or body["input"]]
        system = _text(body.get("instructions") or body.get("system")) or dict(turns).get("system", "")
        call = Call(path, body, headers, system, [text for role, text in turns if role != "system"])
        prompt, step = call.prompt, CACHE_BLOCK_TOKENS * CHARS_PER_TOKEN
        prefixes = {end: hash(prompt[:end]) for end in range(CACHED_FROM_TOKENS * CHARS_PER_TOKEN, len(prompt), step)}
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
        # A prefix is usable only once a first reply is out.
        self._prefixes.update(prefixes.values())
        call.tokens = len(prompt) // CHARS_PER_TOKEN - cached, cached, len(reply) // CHARS_PER_TOKEN + 1
        return {"id": "simulated", "model": body["model"], **_payload(path, reply, *call.tokens)}


def _payload(path: str, reply: str, fresh: int, cached: int, output: int) -> dict[str, Any]:
    cut, details = isinstance(reply, Cut), {"cached_tokens": cached}
    if path.endswith("/responses"):
        return {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}],
            "usage": {"input_tokens": fresh + cached, "output_tokens": output, "input_tokens_details": details},
        }
    if path.endswith("/messages"):
        usage = {"input_tokens": fresh, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {
            "content": [{"type": "text", "text": reply}],
            "stop_reason": "end_turn",
            "usage": usage | {"output_tokens": output},
        }
    return {
        "choices": [{"message": {"role": "assistant", "content": reply}, "finish_reason": "length" if cut else "stop"}],
        "usage": {"prompt_tokens": fresh + cached, "completion_tokens": output, "prompt_tokens_details": details},
    }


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
        try:
            status, result = 200, self.owner.route(self.command, self.path, raw, dict(self.headers))
        except Fault as fault:
            status, result = fault.status, fault.body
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
        if status != 200:
            self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None: ...

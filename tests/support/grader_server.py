"""A judge and an `http` grader's service on one loopback port. Tests replace `judge`, `score` or `reply`."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import LoopbackServer
from tuneyard.core.endpoints import Endpoint

KEY = "sk-grader-0123456789"


@dataclass
class Received:
    path: str
    headers: Message
    body: dict


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = Received(self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.received.append(request)
        status, body, *headers = self.server.reply(request)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in [*headers, ("Content-Length", len(content))]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class GraderServer(LoopbackServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(_Handler)
        self.received = []
        self.is_closing = threading.Event()  # For a reply that is never to come.
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __exit__(self, *_):
        self.is_closing.set()
        super().__exit__()

    def judge(self, messages):
        return "Score: 1"

    def score(self, body):
        return float(body["sample"]["output_text"] == body["expected"])

    def reply(self, request):
        """The status, the body as JSON or bytes, and then any headers as pairs."""
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return 401, {"error": {"message": f"{request.headers['Authorization']} is no key"}}
        if request.path == "/v1/chat/completions":
            return 200, completion(self.judge(request.body["messages"]))
        return (200, {"score": self.score(request.body)}) if request.path == "/grade" else (404, {})

    def endpoints(self, **options):
        return {
            "referee": Endpoint(**{"url": f"{self.url}/v1", "key": KEY, "model": "judge-model"} | options),
            "checker": Endpoint(**{"url": f"{self.url}/grade", "key": KEY} | options),
        }

    def environment(self, **options):
        named = {name: each.model_dump() for name, each in self.endpoints(**options).items()}
        return {"TUNEYARD_GRADER_ENDPOINTS": json.dumps(named)}


def completion(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}

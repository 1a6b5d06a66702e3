"""A mock text API. It enforces its own limits, and periodically sends an extra 429."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REQUESTS_PER_SECOND = 20
TOKENS_PER_SECOND = 1000
THROTTLE_INTERVAL = 17


class MockApi(ThreadingHTTPServer):
    """`GET /<n>` uses n tokens. `outcomes` counts the responses by outcome."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.outcomes: Counter[str] = Counter()
        self._served: list[tuple[float, int]] = []
        self._lock = threading.Lock()

    def check_request(self, tokens: int) -> str:
        with self._lock:
            now = time.monotonic()
            recent = [used for at, used in self._served if at > now - 1]
            if len(recent) >= REQUESTS_PER_SECOND or sum(recent) + tokens > TOKENS_PER_SECOND:
                outcome = "over the limit"
            elif (self.outcomes.total() + 1) % THROTTLE_INTERVAL == 0:
                outcome = "throttled"
            else:
                outcome = "served"
                self._served.append((now, tokens))
            self.outcomes[outcome] += 1
            return outcome


class Handler(BaseHTTPRequestHandler):
    server: MockApi

    def do_GET(self) -> None:
        tokens = int(self.path[1:])
        served = self.server.check_request(tokens) == "served"
        self.send_response(200 if served else 429)
        if not served:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"tokens": tokens if served else 0}).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass

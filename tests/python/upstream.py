"""A strict upstream API on loopback, and each client adapter behind one blocking interface."""

import asyncio
import contextlib
import gzip
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import httpx
import httpx2
import requests

import paceline

COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "hello"}}],
    "usage": {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7},
}


class Upstream(ThreadingHTTPServer):
    """Counts a request after a random delay, and refuses more than `count` in any `period`.

    Query parameters: `chunks` and `interval` send the body in parts, `hold` waits for
    `may_finish` before the last part, `truncate` omits that part, and `gzip` compresses.
    """

    request_queue_size = 128

    def __init__(self, count=10**9, period=1, max_delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", f"127.0.0.1:{self.server_port}"
        self.count, self.period, self.max_delay = count, period, max_delay
        self.statuses, self.arrival_times, self.bodies = Counter(), [], []
        # The status and the headers of the next responses.
        self.scripted_responses = []
        self.active_count = self.peak_active_count = 0
        self.may_finish, self.lock, self.random = (
            threading.Event(),
            threading.Lock(),
            random.Random(1),
        )

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.may_finish.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients abandon responses on purpose."""

    def check_request(self):
        time.sleep(self.random.uniform(0, self.max_delay))
        with self.lock:
            now = time.monotonic()
            is_full = sum(it > now - self.period for it in self.arrival_times) >= self.count
            default = (429 if is_full else 200, {})
            status, headers = self.scripted_responses.pop(0) if self.scripted_responses else default
            self.arrival_times.append(now)
            self.statuses[status] += 1
            self.active_count += 1
            self.peak_active_count = max(self.peak_active_count, self.active_count)
            return status, headers


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        server.bodies.append(self.read_body())
        status, headers = server.check_request()
        body = json.dumps(COMPLETION).encode()
        if "gzip" in query:
            body, headers = gzip.compress(body), {**headers, "Content-Encoding": "gzip"}
        try:
            self.send_response(status)
            fields = {"Content-Type": "application/json", "Content-Length": len(body), **headers}
            for name, value in fields.items():
                self.send_header(name, value)
            self.end_headers()
            part_count = int(query.get("chunks", 2)) - 1
            for index in range(part_count):
                self.wfile.write(body[index : index + 1])
                time.sleep(float(query.get("interval", 0)))
            if "hold" in query:
                server.may_finish.wait()
        finally:
            # Before the last byte, after which the client may start another request.
            with server.lock:
                server.active_count -= 1
        if "truncate" not in query:
            self.wfile.write(body[part_count:])

    do_POST = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *arguments):
        pass


class RequestsClient:
    def __init__(self, *args, **options):
        self.adapter = paceline.requests.RateLimitAdapter(*args, **options)
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.mount("http://", self.adapter)

    def post(self, url, body=None, headers=None):
        """Returns the status and the decoded body."""
        response = self.session.post(url, body, headers=headers)
        return response.status_code, response.json()

    def open_stream(self, url):
        """Returns functions that read the rest of the body, and close the response."""
        response = self.session.get(url, stream=True)
        return lambda: b"".join(response.iter_content(1)), response.close

    def close(self):
        self.session.close()


class HttpxClient:
    def __init__(self, library, *args, **options):
        self.adapter = getattr(paceline, library.__name__).RateLimitTransport(*args, **options)
        self.client = library.Client(transport=self.adapter, timeout=60)

    def post(self, url, body=None, headers=None):
        response = self.client.post(url, content=body, headers=headers)
        return response.status_code, response.json()

    def open_stream(self, url):
        response = self.client.send(self.client.build_request("GET", url), stream=True)
        return response.read, response.close

    def close(self):
        self.client.close()


class _AsyncClient:
    """Runs an async client on a loop in another thread."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def post(self, url, body=None, headers=None):
        async def generate_chunks():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else generate_chunks()
        return self.run_coroutine(self.post_async(url, content, headers))

    def close(self):
        self.run_coroutine(self.close_async())
        self.run_coroutine(self.loop.shutdown_asyncgens())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


class AsyncHttpxClient(_AsyncClient):
    def __init__(self, library, *args, **options):
        self.adapter = getattr(paceline, library.__name__).AsyncRateLimitTransport(*args, **options)
        super().__init__()
        self.client = library.AsyncClient(transport=self.adapter, timeout=60)
        self.close_async = self.client.aclose

    async def post_async(self, url, body=None, headers=None):
        response = await self.client.post(url, content=body, headers=headers)
        return response.status_code, response.json()

    def open_stream(self, url):
        request = self.client.build_request("GET", url)
        response = self.run_coroutine(self.client.send(request, stream=True))
        return lambda: self.run_coroutine(response.aread()), lambda: self.run_coroutine(
            response.aclose()
        )


class AiohttpClient(_AsyncClient):
    def __init__(self, *args, **options):
        async def create_session():
            return aiohttp.ClientSession(middlewares=[self.adapter])

        self.adapter = paceline.aiohttp.RateLimitMiddleware(*args, **options)
        super().__init__()
        self.session = self.run_coroutine(create_session())
        self.close_async = self.session.close

    async def post_async(self, url, body=None, headers=None):
        async with self.session.post(url, data=body, headers=headers) as response:
            return response.status, await response.json()

    def open_stream(self, url):
        async def read_body():
            return b"".join([chunk async for chunk in response.content.iter_any()])

        async def close_response():
            response.close()

        async def send_request():
            return await self.session.get(url)

        response = self.run_coroutine(send_request())
        return lambda: self.run_coroutine(read_body()), lambda: self.run_coroutine(close_response())


CLIENTS = {
    "requests": RequestsClient,
    "httpx": lambda *args, **options: HttpxClient(httpx, *args, **options),
    "httpx async": lambda *args, **options: AsyncHttpxClient(httpx, *args, **options),
    "httpx2": lambda *args, **options: HttpxClient(httpx2, *args, **options),
    "httpx2 async": lambda *args, **options: AsyncHttpxClient(httpx2, *args, **options),
    "aiohttp": AiohttpClient,
}


def send_at_upstream_limit(client_name, count, period, request_count):
    """Sends requests concurrently under the limit of a new upstream, and returns that upstream."""
    with (
        Upstream(count, period, max_delay=0.05) as upstream,
        contextlib.closing(CLIENTS[client_name](f"{count}/{period}s", store="memory://")) as client,
        ThreadPoolExecutor(count) as threads,
    ):
        list(threads.map(client.post, [upstream.url] * request_count))
    return upstream

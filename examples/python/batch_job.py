"""Four processes share an API's request and token budgets. Usage: batch_job.py STORE_URL"""

import json
import multiprocessing
import sys
import threading
from http.client import HTTPConnection

from mock_api import MockApi

from paceline import Limiter, acquire_all

ESTIMATE = 100

# The windows are longer than the API's second, because a request takes time to arrive.
requests = Limiter("20/1.5s", name="batch-requests", store=sys.argv[1])
tokens = Limiter("1000/1.5s", name="batch-tokens", store=sys.argv[1])


def request_summary(port: int, length: int) -> int:
    while True:
        charge = acquire_all([(requests, "", 1), (tokens, "", ESTIMATE)])
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/{length}")
        response = connection.getresponse()
        used: int = json.load(response)["tokens"]
        charge.parts[1].settle(used)
        if response.status == 200:
            return used
        # Every process pauses, not only the one that received the 429.
        requests.block("", float(response.headers["Retry-After"]))


if __name__ == "__main__":
    api = MockApi()
    with multiprocessing.Pool(4) as pool:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        jobs = [(api.server_port, 20 + number * 2) for number in range(36)]
        total = sum(pool.starmap(request_summary, jobs))
    print(json.dumps({"tokens": total, **api.outcomes}))

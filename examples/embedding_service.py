"""Serves sentence embeddings on loopback from two workers with threads, and puts it under load.

memstow run examples/embedding_service.py [--short]
"""

import hashlib
import json
import multiprocessing
import random
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.synchronize import Event
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ("memory", "follows", "the", "live", "tensors", "of", "a", "running", "model")


class Handler(BaseHTTPRequestHandler):
    model: Any = None

    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = self.model.encode(texts).tobytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def serve(server: ThreadingHTTPServer, stop: Event) -> None:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stop.wait()


def ask(url: str, texts: list[str]) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(texts).encode(), timeout=300) as response:
        return bytes(response.read())


def main(is_short: bool) -> None:
    # One thread only, since OpenMP's threads would not survive the fork.
    torch.set_num_threads(1)
    Handler.model = SentenceTransformer(MODEL, device="cpu")
    Handler.model.encode(["warm up"])
    server, context = (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler),
        multiprocessing.get_context("fork"),
    )
    stop = context.Event()
    workers = [context.Process(target=serve, args=(server, stop), daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()

    rng, digest, url = (
        random.Random(0),
        hashlib.sha256(),
        f"http://127.0.0.1:{server.server_port}",
    )
    most_texts, longest = (3, 10) if is_short else (32, 200)
    for clients in (1, 4) if is_short else (1, 6, 2, 8, 1, 4):
        requests = [
            [
                " ".join(rng.choices(WORDS, k=rng.randint(3, longest)))
                for _ in range(rng.randint(1, most_texts))
            ]
            for _ in range(2 * clients)
        ]
        with ThreadPoolExecutor(clients) as threads:
            digest.update(b"".join(threads.map(ask, [url] * len(requests), requests)))
    stop.set()
    for worker in workers:
        worker.join()
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main("--short" in sys.argv)

"""A Hugging Face hub on loopback, for the real client to talk to, with faults on demand."""

import hashlib
import re
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

MIB = 2**20


class Hub:
    def __init__(self, contents):
        self.contents = contents  # by "repository@commit/path"
        self.faults = defaultdict(list)  # by file name: what its next downloads meet, in order
        self.refusals = []  # statuses that the next requests of any kind meet
        self.listed_sizes = {}  # by file name, where the hub should claim another
        self.takes_ranges = True
        self.token = None
        self.requests = 0
        self.downloads = []  # (file name, first byte)
        self.closing = threading.Event()

    def handler(self, *arguments):
        return _Handler(self, *arguments)


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, hub, *arguments):
        self.hub = hub
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def log_message(self, *_):
        pass

    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.hub
        hub.requests += 1
        stored, repository, commit, path = re.fullmatch(r"(/stored)?/(.+?/.+?)/resolve/(\w+)/(.+)", self.path).groups()
        content, name = hub.contents.get(f"{repository}@{commit}/{path}"), path.rpartition("/")[2]
        if hub.refusals:
            return self.answer(hub.refusals.pop(0), {"Retry-After": 1})
        if hub.token and not stored and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403)
        if content is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not stored and not name.endswith(".json"):  # a large file lives elsewhere, and is known by its SHA-256
            linked = {
                "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
                "X-Linked-Size": hub.listed_sizes.get(name, len(content)),
                "Location": f"http://{self.headers['Host']}/stored{self.path}",
            }
            return self.answer(302, {"X-Repo-Commit": commit, **linked})
        if self.command == "HEAD":
            blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{blob}"'}, content)
        return self.send_content(name, content)

    do_HEAD = do_GET

    def send_content(self, name, content):
        hub = self.hub
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = 0, len(content) - 1
        if asked and hub.takes_ranges:
            start, end = int(asked[1]), int(asked[2] or end)
        ranged = {"Content-Range": f"bytes {start}-{end}/{len(content)}"} if asked and hub.takes_ranges else {}
        body, fault = content[start : end + 1], None
        if not (asked and asked[2]):  # which would be a look at the header
            hub.downloads.append((name, start))
            fault = hub.faults[name].pop(0) if hub.faults[name] else None
        if isinstance(fault, int):
            return self.answer(fault)
        sent = {"cut": body[: MIB + 1], "stall": body[: MIB + 1], "wrong": bytes(len(body))}.get(fault, body)
        self.answer(206 if ranged else 200, ranged, sent, length=len(body))
        return hub.closing.wait(120) if fault == "stall" else None

"""A Hugging Face hub and its CDN on loopback, for the real client to talk to, with faults on demand.

As on the real CDN, an address that was signed for a request with a range serves that range alone.
"""

import hashlib
import re
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

from bootstrap.steps.weights import hub as client
from bootstrap.steps.weights.headers import HEADER_BYTES
from tests.support.loopback import QuietHandler, local_server
from warmtalk.weights import layout, manifest

MIB = 2**20
CUT = 10 * MIB  # what huggingface_hub writes at a time: a cut or a stall comes just after as many bytes


class LoopbackHub:
    def __init__(self, contents):
        self.contents = contents  # by "repository@commit/path"
        self.faults = defaultdict(list)  # by file name: what its next downloads meet, in order
        self.refusals = []  # (status, headers) or None, for the next requests to the hub
        self.listed_sizes = {}  # by file name, where the hub should claim another
        self.serves_ranges = True
        self.resumes = True  # whether an address that was signed for the whole file serves a range of it too
        self.offers_xet = False  # and then refuses a token for it, as a mirror may
        self.barrier = None  # at which every download waits
        self.token = None
        self.requests = []  # the file's name, for each request to the hub; those to the CDN are not counted
        self.downloads = []  # (file name, first byte)
        self.bytes_sent = Counter()  # by file name
        self.cdn_saw_token = False
        self.closing = threading.Event()

    @contextmanager
    def running(self):
        """Yields the hub's address."""
        with local_server(partial(_Handler, self)) as address, local_server(partial(_Handler, self)) as cdn:
            self.cdn = cdn.replace("127.0.0.1", "localhost")  # huggingface_hub 1.x tells the two apart by host name
            try:
                yield address
            finally:
                self.closing.set()


def published_contents(tiny_folder):
    """The tiny stand-ins as a hub would have them, by path in a weights folder."""
    import torch
    from safetensors.torch import save

    contents = {file.path: path.read_bytes() for file in manifest.FILES if (path := tiny_folder / file.path).exists()}
    return contents | {layout.AUDIO_ENCODER_SAFETENSORS: save(torch.load(tiny_folder / layout.AUDIO_ENCODER))}


@contextmanager
def publishing(contents, monkeypatch):
    """A running hub that has `contents`, with the manifest and HF_ENDPOINT pointing at it."""
    files = [
        replace(file, size=file.size and len(content), sha256=file.sha256 and _sha256(content))
        for file in manifest.FILES
        for content in [contents[file.path]]
    ]
    monkeypatch.setattr(manifest, "FILES", files)
    monkeypatch.setattr(manifest, "LAYOUT", "tiny")
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None, time=time.time))
    hub = LoopbackHub({file.origin: contents[file.path] for file in files})
    with hub.running() as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield hub


@cache
def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(QuietHandler):
    def __init__(self, hub, *arguments):
        self.hub = hub
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def respond(self, status, headers=(), length=0):
        self.send_response(status)
        for name, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        hub = self.hub
        if self.path == "/xet-token":
            hub.requests.append("xet-token")
            return self.respond(404)
        route = re.fullmatch(r"(?:/signed-for-([^/]+))?/(.+?/.+?)/resolve/(\w+)/(.+)", self.path)
        signed_range, repository, commit, path = route.groups()
        content, name = hub.contents.get(f"{repository}@{commit}/{path}"), path.rpartition("/")[2]
        asked_range = self.headers.get("Range", "bytes=all").removeprefix("bytes=")
        if signed_range:
            hub.cdn_saw_token |= "Authorization" in self.headers
            is_valid = signed_range == asked_range or (signed_range == "all" and hub.resumes)
            return self.send_content(name, content) if is_valid else self.respond(403)
        hub.requests.append(name)
        if hub.refusals and (refusal := hub.refusals.pop(0)):
            return self.respond(*refusal)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.respond(403)
        if content is None:
            return self.respond(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not name.endswith(".json"):  # a large file is on the CDN, and is known by its SHA-256
            linked = {
                "X-Linked-Etag": f'"{_sha256(content)}"',
                "X-Linked-Size": hub.listed_sizes.get(name, len(content)),
                "Location": f"{hub.cdn}/signed-for-{asked_range}{self.path}",
            }
            if hub.offers_xet:
                linked |= {"X-Xet-Hash": _sha256(content), "X-Xet-Refresh-Route": f"{hub.cdn}/xet-token"}
            return self.respond(302, {"X-Repo-Commit": commit, **linked})
        if self.command == "HEAD":
            blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            return self.respond(200, {"X-Repo-Commit": commit, "ETag": f'"{blob}"'}, len(content))
        return self.send_content(name, content)

    do_HEAD = do_GET

    def send_content(self, name, content):
        hub = self.hub
        asked = hub.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(asked[1]) if asked else 0
        body, fault = memoryview(content)[start : int(asked[2]) + 1 if asked and asked[2] else None], None
        if self.headers["Range"] != f"bytes=0-{HEADER_BYTES - 1}":  # which is only a look at the header
            hub.downloads.append((name, start))
            hub.bytes_sent[name] += len(body)
            if hub.barrier:
                hub.barrier.wait()
            with suppress(IndexError):
                fault = hub.faults[name].pop(0)
        if isinstance(fault, int):
            return self.respond(fault)
        ranged = {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(content)}"} if asked else {}
        self.respond(206 if asked else 200, ranged, len(body))
        if fault in ("cut", "stall"):
            body = body[: CUT + 1000]
        self.wfile.write(bytes(len(body)) if fault == "wrong" else body)
        return hub.closing.wait(120) if fault == "stall" else None

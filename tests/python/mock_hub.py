"""A Hugging Face hub on 127.0.0.1 with one repository, and a second server that stores its large files."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPO = "owner/model"


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    to_storage: bool


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    sized: bool = True  # False: no Content-Length
    cut: int | None = None  # the connection drops after so many bytes...
    hold: threading.Event | None = None  # ...or waits there for this event


def etag(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf"))


def etag_of(name: str, content: bytes) -> str:
    """The SHA-256 of a large file, and git's blob id of a small one."""
    return (
        etag(content) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    )


def refusal(status: int, code: str) -> Reply:
    return Reply(status, {"X-Error-Code": code})


class MockHub:
    def __init__(self) -> None:
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.requests: list[Request] = []
        self.tamper: Callable[[Request, Reply], Reply | None] = lambda request, reply: None
        self.release = threading.Event()
        self.servers = [self.serve(to_storage) for to_storage in (False, True)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def close(self) -> None:
        self.release.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, files: dict[str, bytes], ref: str = "main") -> str:
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def answer(self, request: Request) -> Reply:
        parts = [unquote(part) for part in urlsplit(request.path).path.split("/")[1:]]
        if parts[0] == "content":
            return self.content(request, parts[1], "/".join(parts[2:]))
        is_api = parts[:2] == ["api", "models"]
        owner, model, verb, *rest = [*parts[2:], "", "main"][:5] if is_api else parts
        if f"{owner}/{model}" != REPO:
            return refusal(401, "RepoNotFound")
        revision = rest[0] or "main"
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return refusal(404, "RevisionNotFound")
        if is_api:
            return self.listing(commit, verb)
        name = "/".join(rest[1:])
        if name not in self.commits[commit]:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = self.commits[commit][name]
        headers = {
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{etag_of(name, content)}"',
            "Location": f"/content/{commit}/{quote(name)}",
        }
        if not is_large(name):
            return Reply(307, headers, b"Temporary Redirect")
        headers["X-Linked-Size"] = str(len(content))
        headers["Location"] = self.storage_url.replace("127.0.0.1", "localhost") + headers["Location"]
        return Reply(302, headers, b"Found")

    def listing(self, commit: str, verb: str) -> Reply:
        files = self.commits[commit]
        tree = [{"type": "file", "path": n, "size": len(c), "oid": etag_of(n, c)} for n, c in files.items()]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return Reply(200, body=json.dumps(tree if verb == "tree" else info).encode())

    def content(self, request: Request, commit: str, name: str) -> Reply:
        content = self.commits[commit][name]
        if request.to_storage and request.method == "HEAD":
            return Reply(403)
        headers = {"ETag": f'W/"{etag_of(name, content)}"', "X-Repo-Commit": commit}
        if "range" not in request.headers:
            return Reply(200, headers, content)
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        start, end = int(first), int(last) + 1 if last else len(content)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return Reply(206, headers, content[start:end])

    def serve(self, to_storage: bool) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.command, self.path, headers, to_storage)
                hub.requests.append(request)
                reply = hub.answer(request)
                with suppress(ConnectionError):
                    self.send(hub.tamper(request, reply) or reply)

            do_HEAD = do_GET

            def send(self, reply: Reply) -> None:
                self.send_response_only(reply.status)
                length = {"Content-Length": str(len(reply.body))} if reply.sized else {}
                for name, value in (length | reply.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(reply.body[: reply.cut])
                    if reply.hold and reply.hold.wait():
                        self.wfile.write(reply.body[reply.cut :])

            def log_message(self, format: str, *args: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        return server

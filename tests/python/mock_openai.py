"""A server on 127.0.0.1 that streams answers in OpenAI's format."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


@dataclass
class Post:
    path: str
    body: dict
    authorization: str | None
    port: int  # tells connections apart
    time: float


@dataclass
class Reply:
    pieces: Iterable[bytes | float]  # a number is a pause in seconds
    status: int = 200
    cut: bool = False  # the connection drops after the pieces


def event(**fields) -> bytes:
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def delta(**fields) -> bytes:
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": None}], usage=None)


def usage(tokens: int, **more) -> bytes:
    return event(choices=[], usage={"prompt_tokens": 20, "completion_tokens": tokens, **more})


def usual_answer(post: Post) -> Reply:
    """Seven tokens in two chunks."""
    if "prompt" in post.body:
        chunks = [event(choices=[{"text": text}]) for text in ("Très ", "bien")]
    else:
        chunks = [delta(role="assistant", content=""), delta(content="Très "), delta(content="bien")]
    return Reply([b"".join([*chunks, usage(7), DONE])])


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


class MockOpenAi:
    def __init__(self) -> None:
        self.models = ["first <&>", "second"]
        self.posts: list[Post] = []
        self.answer: Callable[[Post], Reply] = usual_answer
        mock = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                listing = json.dumps({"data": [{"id": name} for name in mock.models]}).encode()
                self.send(Reply([listing]) if self.path == "/v1/models" else Reply([], 404))

            def do_POST(self) -> None:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                key = self.headers["Authorization"]
                post = Post(self.path, body, key, self.client_address[1], time.monotonic())
                mock.posts.append(post)
                self.send(mock.answer(post))

            def handle(self) -> None:
                with suppress(ConnectionError):
                    super().handle()

            def send(self, reply: Reply) -> None:
                self.send_response(reply.status)
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
                for piece in reply.pieces:
                    if isinstance(piece, bytes):
                        self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                    else:
                        time.sleep(piece)
                self.close_connection = reply.cut
                if not reply.cut:
                    self.wfile.write(b"0\r\n\r\n")

            def log_message(self, format: str, *args: object) -> None:
                pass

        self.server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.002,), daemon=True).start()

    def __enter__(self) -> "MockOpenAi":
        return self

    def __exit__(self, *exception: object) -> None:
        self.server.shutdown()
        self.server.server_close()

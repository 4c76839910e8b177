"""Runs `forerun serve`, and talks to it."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, forerun, model, *flags, key=None, **options):
        self.key = key
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*forerun.command, "serve", model, "--port", 0, "--threads", 1, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stderr=self.log_file, **options)
        wait_until(lambda: "serving" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.url, port = re.search(r"at (http://\S+:(\d+))", self.log()).groups()
        self.port = int(port)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        """It must end cleanly, which under the sanitizers also means without a leak."""
        try:
            if not failure:
                self.process.terminate()
                assert self.process.wait(120) == 0, self.log()
        finally:
            self.process.kill()

    def log(self):
        return Path(self.log_file.name).read_text(errors="replace")

    def openai(self):
        import openai

        return openai.OpenAI(base_url=self.url + "/v1", api_key=self.key or "none", max_retries=0)

    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        """A connection on which the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *arguments, **options):
        connection = self.send(*arguments, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def post(self, path, body):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def refusal(self, path, body, status=400):
        response = self.call(path, body)
        assert response.status == status, response.text
        return json.loads(response.text)["error"]

    def events(self, path, body):
        response = self.call(path, body | {"stream": True})
        assert response.status == 200 and "text/event-stream" in response.headers["Content-Type"], (
            response.text
        )
        return events_of(response.text)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def metrics(self):
        """Without the labels that all have."""
        text = re.sub(r'(engine|model_name)="[^"]*",?', "", self.call("/metrics").text).replace(",}", "}")
        pairs = (line.replace("{}", "").rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")
        return {name.removeprefix("vllm:"): float(value) for name, value in pairs}

    def wait_for(self, **wanted):
        """The metrics, once they have these values."""
        return wait_until(lambda: wanted.items() <= (metrics := self.metrics()).items() and metrics)

    def wait_for_rest(self):
        return self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


def events_of(text):
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))

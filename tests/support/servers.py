"""Runs `splitfire serve` as a process on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from functools import cached_property
from pathlib import Path

SPLITFIRE = [sys.executable, "-m", "splitfire"]
ROOT = Path(__file__).parents[2]
ENV = os.environ | {"PYTHONPATH": str(ROOT / "src")}


def with_faults(**settings):
    """An environment for the faults in `faults/sitecustomize.py`."""
    return ENV | settings | {"PYTHONPATH": f"{ROOT / 'tests/support/faults'}{os.pathsep}{ENV['PYTHONPATH']}"}


def wait_for(condition, seconds=60, pause_s=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause_s)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def children_of(pid):
    listing = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True, text=True).stdout
    return [child for child in map(int, listing.split()) if is_running(child)]


@contextlib.contextmanager
def reserved_port():
    """A port that servers can listen on, and that the kernel gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Endpoint:
    tls = None  # the SSL context of `call`

    def __init__(self, url, key=None):
        self.url, self.key = url, key

    # Each SDK takes over a second to import, which a process that does not use it is spared.
    @cached_property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0)

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def call(self, path, body=None, headers=None):
        """The status and the body, parsed if it is JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"}
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            response = urllib.request.urlopen(request, timeout=300, context=self.tls)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def workers(self):
        return self.call("/status")[1]["workers"]

    def worker(self):
        return self.workers()[0]

    def metric(self, *texts):
        """The sum of the series whose lines hold all those texts."""
        lines = [line for line in self.call("/metrics")[1].splitlines() if all(text in line for text in texts)]
        return sum(float(line.split()[-1]) for line in lines if not re.match(r"#|[\w:]+_created", line))

    def total(self, field, role=None):
        return sum(one[field] for one in self.workers() if role in (None, one["role"]))

    def stream(self, prompt, count, tokens=None, headers=None, **fields):
        """The token ids, which also gather in `tokens` as they come. By default nothing comes from the cache."""
        tokens, extra = [] if tokens is None else tokens, {"ignore_eos": True, "return_token_ids": True}
        for chunk in self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=count,
            seed=7,
            presence_penalty=0.5,
            stream=True,
            extra_headers=headers,
            extra_body=extra | {"cache_salt": uuid.uuid4().hex} | fields,
        ):
            tokens += chunk.choices[0].token_ids
        return tokens

    def wait_until_idle(self):
        wait_for(
            lambda: (
                not any(one[name] for one in self.workers() for name in ("running", "waiting", "pages_leased", "saves"))
            )
        )


class Server(Endpoint):
    def __init__(self, process, log_path, key):
        self.process, self.log_path = process, log_path
        wait_for(lambda: "Serving" in self.log or process.poll() is not None, 300)
        assert process.poll() is None, self.log
        url, self.port = re.search(r"(https?://[\d.]+:(\d+))", self.log).groups()
        super().__init__(url, key)

    @property
    def log(self):
        return self.log_path.read_text()


@contextlib.contextmanager
def serve(model, *flags, key=None, command=SPLITFIRE, env=ENV, verb="serve"):
    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "log").open("w") as log:
        arguments = [*command, verb, str(model), "--port", "0", *flags, *(["--api-key", key] if key else [])]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=env, cwd=scratch)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
            process.wait()


def assert_recorded_requests_are_answered(server, shared, pattern="*.json", **overrides):
    paths = sorted((shared / "client-requests").glob(pattern))
    assert paths
    for recorded in map(json.loads, map(Path.read_text, paths)):
        status, reply = server.call(recorded["route"], recorded["body"] | overrides, recorded["headers"])
        assert status == 200, reply
        if isinstance(reply, dict):
            assert reply["input_tokens"] > 0
        else:
            assert re.search(
                r'"finish_reason":"|event: (response.completed|response.incomplete|message_stop)', reply
            ), reply

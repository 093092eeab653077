"""Runs the real `tandem` command. It needs only the package on the path, and no console script."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

TANDEM = (sys.executable, "-P", "-m", "tandem.cluster.cli")
TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The GPU tests use these. A machine without a network can name local files.
MODEL, DRAFTER = os.environ.get("TANDEM_TEST_MODEL", TARGET), os.environ.get("TANDEM_TEST_DRAFT", DRAFT)

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tandem(*arguments, **options):
    """Run a command that ends by itself."""
    return subprocess.run([*TANDEM, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def eventually(condition, seconds=180):
    """Poll the condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Endpoint:
    """A small HTTP client for a server on loopback."""

    def __init__(self, port, api_key=None):
        self.port, self.api_key = port, api_key
        self.url = f"http://127.0.0.1:{port}"

    def request(self, path, body=None, read=json.load):
        """Return the status and the JSON. The status is 0 if nothing answers."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with _DIRECT.open(request, timeout=300) as response:
                return response.status, read(response)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, None

    def get(self, path):
        return self.post(path, None)

    def text(self, path):
        status, answer = self.request(path, read=lambda response: response.read().decode())
        assert status == 200, (status, answer)
        return answer

    def post(self, path, body):
        status, answer = self.request(path, body)
        assert status == 200, (status, answer)
        return answer

    def healthy(self):
        return self.request("/health")[0] == 200

    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "unused", max_retries=0)


class Server(Endpoint):
    """`with Server("-m", model) as server:` waits until it serves, and stops it afterwards."""

    def __init__(self, *flags, api_key=None, port=None, command=(*TANDEM, "serve"), env=None, cwd=None):
        super().__init__(port or free_port(), api_key)
        flags = [*map(str, flags), "--port", str(self.port), *(["--api-key", api_key] if api_key else [])]
        self._log = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *flags],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
        self._seen = {psutil.Process(self.process.pid)}

    def __enter__(self):
        try:
            self.wait_for("Serving ")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *failure):
        self.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, text, seconds=500):
        def printed():
            ended = self.process.poll() is not None
            assert text in self.output or not ended, f"the server ended:\n{self.output}"
            self.processes()
            return text in self.output

        eventually(printed, seconds)

    def processes(self):
        """Return the living processes that were ever seen to descend from the server, orphans included."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return living(self._seen)

    def press_ctrl_c(self):
        """Send SIGINT to the whole process group, as a terminal does, and return the exit status."""
        self.processes()
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)

    def terminate(self):
        self.processes()
        self.process.terminate()
        return self.process.wait(90)

    def close(self):
        try:
            self.terminate()
        finally:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()

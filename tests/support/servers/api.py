"""Serves the HTTP API under uvicorn on loopback, without Ray."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass, replace

import anthropic
import httpx
import openai
import uvicorn

from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.routes import create_api
from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request, RequestOutput
from tandem.workers.sources.opening import open_checkpoint

ACTORS = [{"role": "shard", "device": "cpu:0", "pid": 7, "state": "running"}]


class Engine:
    """Stands in for the supervisor: it has a plan and a client, and starts no actors."""

    def __init__(self, plan, channel=None):
        self.plan, self.client = plan, channel and EngineClient(channel)

    async def status(self):
        return {"actors": ACTORS}


def model_with(template):
    tokenizer = template.tokenizer
    return ServedModel(name="tiny", tokenizer=tokenizer, template=template, vocab_size=tokenizer.size)


@dataclass
class Api:
    service: Service
    url: str
    client: openai.OpenAI
    http: httpx.Client

    def change_model(self, monkeypatch, **changes):
        """Serve a model with these fields changed, until the test ends."""
        if "tokenizer" in changes:
            changes["vocab_size"] = changes["tokenizer"].size
        monkeypatch.setattr(self.service, "model", replace(self.service.model, **changes))

    def anthropic(self, key="unused"):
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=transport)


@contextlib.contextmanager
def serving(plan, channel=None, api_key=None, **model_fields):
    checkpoint = open_checkpoint(plan.model)
    tokenizer = load_tokenizer(checkpoint)
    template = load_template(checkpoint, tokenizer)
    model = ServedModel(name="tiny", tokenizer=tokenizer, template=template, vocab_size=tokenizer.size, **model_fields)
    service = Service(model, Engine(plan, channel))
    app = create_api(service, api_key=api_key)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            key = api_key or "unused"
            transport = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport) as client:
                yield Api(service, url, client, http)
    finally:
        if service.engine.client:
            service.engine.client.close()
        server.should_exit = True
        thread.join()


class Script:
    """The engine's end of a real channel. A test drives it to get exact steps, or a failure at an exact moment."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.front = Channel(socket.create_connection(listener.getsockname()))
            self.link = Channel(listener.accept()[0])

    def hear(self):
        assert self.link.ready(30), "the front end sent nothing"
        message = self.link.receive(Request | Cancel | GrammarVocab)
        return self.hear() if isinstance(message, GrammarVocab) else message

    def say(self, request, tokens, **fields):
        self.link.send(EngineOutputs([RequestOutput(request.id, list(tokens), **fields)], 1, 0, 16))


def events(text):
    """Return the JSON events of a whole stream."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)

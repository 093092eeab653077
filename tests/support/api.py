"""The HTTP API under uvicorn on loopback, without Ray."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

import anthropic
import httpx
import openai
import uvicorn

from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.routes import create_api
from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request, RequestOutput
from tandem.workers.sources.opening import open_checkpoint

ACTORS = [{"role": "shard", "device": "cpu:0", "pid": 7, "state": "running"}]


@dataclass
class Api:
    service: Service
    url: str
    client: openai.OpenAI
    http: httpx.Client

    def anthropic(self, key="unused"):
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=transport)


@contextlib.contextmanager
def serving(plan, link=None, **settings):
    async def status():
        return {"actors": ACTORS}

    checkpoint = open_checkpoint(plan.model)
    tokenizer = load_tokenizer(checkpoint)
    service = Service(
        model_name="tiny",
        tokenizer=tokenizer,
        template=load_template(checkpoint, tokenizer),
        plan=plan,
        engine=link and EngineClient(link),
        status=status,
        **settings,
    )
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(create_api(service), log_config=None, timeout_graceful_shutdown=2))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            key = service.api_key or "unused"
            transport = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport) as client:
                yield Api(service, url, client, http)
    finally:
        if service.engine:
            service.engine.close()
        server.should_exit = True
        thread.join()


class Script:
    """The leader's end of a real link, worked by a test that needs exact steps or a failure at an exact moment."""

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
    """The JSON events of a whole stream."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)

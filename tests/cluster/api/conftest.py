import pytest
from tokenizers import Tokenizer

from support.engines.engine import plan_for, start_engine
from support.models.tiny import tiny_model
from support.servers.api import Script, serving
from tandem.cluster.client.engine_client import EngineClient


@pytest.fixture(scope="session")
def model():
    return tiny_model("qwen3", 2)


@pytest.fixture(scope="session")
def oracle(model):
    """Return the tokenizer that the model was made with."""
    return Tokenizer.from_file(str(model.hf / "tokenizer.json"))


@pytest.fixture(scope="module")
def live(model):
    """Serve the real engine. It drafts for itself, so that steps bring several tokens."""
    options = dict(draft_inline=True, ctx_size=2048, max_model_len=512)
    with start_engine(model.gguf, model.gguf, **options) as engine, serving(engine.plan, engine.channel) as api:
        yield api


@pytest.fixture(scope="module")
def api(model):
    """Serve the API without an engine, until a test asks for `script`."""
    with serving(plan_for(model.gguf, ctx_size=32768)) as api:
        yield api


@pytest.fixture
def script(api):
    script = Script()
    api.service.engine.client = engine = EngineClient(script.front)
    yield script
    api.service.engine.client = None
    engine.close()
    script.link.close()

"""The real Codex, Claude Code and opencode each run a tool for a scripted model, and send its result back.

Each has a home of its own, in a network namespace with only loopback.
"""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from support.engines.engine import plan_for
from support.engines.images import plan_with_images, serving_images
from support.machines.sealed import in_sealed_network
from support.models import chat_templates
from support.models.tiny import tiny_model
from support.models.vision import vision_model
from support.servers.api import Script, model_with, serving
from tandem.cluster.api.errors import ApiError
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.workers.protocol.messages import Request

pytestmark = pytest.mark.external

TASK, NOTE, ANSWER = "Do the task.", "The code is 7341.", "All is done."
SUBTASK = {"task_name": "sub", "message": "Help.", "fork_turns": "none"}
PATCH = '*** Begin Patch\n*** Add File: made.txt\n+Zürich "ZH"\n*** End Patch\n'


def codex(url, model):
    settings = {
        "model_provider": "tandem",
        "model_providers.tandem.name": "Tandem",
        "model_providers.tandem.base_url": f"{url}/v1",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "features.plugins": False,
    }
    options = [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
    return ["exec", "--skip-git-repo-check", "--sandbox=workspace-write", f"--model={model}", *options, TASK], {}


def claude(url, model):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return ["--print", TASK, f"--model={model}", "--allowedTools=Read"], environment


def opencode(url, model):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {model: {}}}
    config = {"provider": {"tandem": provider}, "autoupdate": False, "share": "disabled"}
    switches = [f"OPENCODE_DISABLE_{each}" for each in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")]
    environment = {"OPENCODE_CONFIG_CONTENT": json.dumps(config)} | dict.fromkeys(switches, "1")
    return ["run", "--pure", f"--model=tandem/{model}", TASK], environment


def seal():
    """Run in the namespace. Remove its route, and return the list in which the server's refusals of POSTs collect."""
    subprocess.run(["ip", "link", "delete", "wire"], check=True)
    refusals, respond = [], ApiError.response

    def record(error, scope, *more):
        refusals.extend([str(error)] * (scope["method"] == "POST"))
        return respond(error, scope, *more)

    ApiError.response = record
    return refusals


def run_agent(command, environment, folder, script, tokenizer, reply_to):
    """Return the agent's exit status and output. `reply_to` writes the model's reply, given a request and its text."""
    work = Path(folder) / "work"
    environment = environment | {"HOME": f"{folder}/home", "PATH": os.environ["PATH"], "PWD": str(work)}
    with open(f"{folder}/output", "w+") as output:
        agent = subprocess.Popen(
            ["timeout", "120", *command],
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        while agent.poll() is None:
            if script.link.ready(0.05) and isinstance(request := script.hear(), Request):
                text = reply_to(request, tokenizer.decode(request.prompt, keep_special=True))
                tokens = tokenizer.encode(f"{text}<|im_end|>", add_special=False)
                for token in tokens[:-1]:
                    script.say(request, [token])
                script.say(request, tokens[-1:], finish="stop")
        output.seek(0)
        return agent.returncode, output.read()


def tool_call(tool, arguments):
    """The model omits the call's opening tag and the reasoning's closing tag."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"I will use a tool.\n\n<function={tool}>\n{parameters}</function>\n</tool_call>"


def round_trip(_, program, model, folder, tool, arguments):
    refusals, results = seal(), []
    plan = msgspec.structs.replace(plan_for(tiny_model("qwen3", 2).gguf, ctx_size=2048), max_model_len=2**20)
    script, template = Script(), chat_templates.template("qwen3.5")

    def reply_to(request, prompt):
        result = prompt.partition(f"<function={tool}>")[2].partition("<tool_response>")[2]
        results.extend([result] if result else [])
        return tool_call(tool, arguments) if f'"name": "{tool}"' in prompt and not result else f"</think>{ANSWER}"

    with serving(plan, script.front) as api:
        api.service.model = model_with(template)
        options, environment = globals()[program](api.url, model)
        outcome = run_agent([program, *options], environment, folder, script, template.tokenizer, reply_to)
    return *outcome, refusals, results


def chat_with_images(_, folder):
    """Codex sends one picture with its task, looks at another with a tool, and is then resumed for another turn."""
    refusals, grids, model, script = seal(), [], vision_model("qwen35"), Script()

    def reply_to(request, prompt):
        grids.append([[each.image.rows, each.image.columns] for each in request.images])
        looked = "<function=view_image>" in prompt
        return f"</think>{ANSWER}" if looked else tool_call("view_image", {"path": f"{folder}/work/1.png"})

    plan = msgspec.structs.replace(plan_with_images(model), max_model_len=2**20)
    with serving_images(model, plan, script.front) as api:
        tokenizer = api.service.model.tokenizer
        template = ChatTemplate(chat_templates.source("qwen3.5"), tokenizer)
        api.service.model = dataclasses.replace(api.service.model, template=template)
        (*options, _), environment = codex(api.url, "tiny")
        turns = [TASK, "--image=0.png"], ["resume", "--last", "And now?"]
        outcomes = [
            run_agent(["codex", *options, *turn], environment, folder, script, tokenizer, reply_to) for turn in turns
        ]
    return outcomes, refusals, grids


@pytest.mark.parametrize(
    ("program", "model", "tool", "arguments", "result"),
    [
        ("codex", "tiny", "exec_command", {"cmd": "cat note.txt"}, NOTE),
        # Codex chooses its tools by the model's name.
        ("codex", "gpt-5.5", "apply_patch", {"input": PATCH}, "made.txt"),
        (
            "codex",
            "gpt-6-sol",
            "functions.exec",
            {"input": 'text(await tools.exec_command({cmd: "cat note.txt"}))'},
            NOTE,
        ),
        ("codex", "gpt-5.5", "tool_search", {"query": "goal"}, "goals.create_goal"),
        ("codex", "gpt-6-sol", "collaboration.spawn_agent", SUBTASK, "/root/sub"),
        ("claude", "tiny", "Read", {"file_path": "WORK/note.txt"}, NOTE),
        ("claude", "opus", "ToolSearch", {"query": "select:NotebookEdit"}, "Tool found: NotebookEdit"),
        ("opencode", "tiny", "read", {"filePath": "WORK/note.txt"}, NOTE),
    ],
    ids=lambda each: each if isinstance(each, str) and each != NOTE else "",
)
def test_a_tool_round_trip(program, model, tool, arguments, result, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/note.txt").write_text(NOTE)
    chat_templates.template("qwen3.5")  # The namespace cannot download what this needs.
    arguments = {key: value.replace("WORK", str(tmp_path / "work")) for key, value in arguments.items()}
    code, output, refusals, results = in_sealed_network(
        round_trip, program, model, str(tmp_path), tool, arguments, environment=dict(os.environ)
    )
    assert (code, refusals, ANSWER in output) == (0, [], True), output
    assert result in results[-1], output
    if tool == "apply_patch":
        assert (tmp_path / "work/made.txt").read_text() == 'Zürich "ZH"\n'


def test_codex_goes_on_with_a_chat_after_an_image(tmp_path):
    if not shutil.which("codex"):
        pytest.skip("codex is not on PATH")
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    for index, picture in enumerate(vision_model("qwen35").pictures):
        (tmp_path / f"work/{index}.png").write_bytes(picture)
    chat_templates.source("qwen3.5")  # The namespace cannot download this.
    outcomes, refusals, grids = in_sealed_network(chat_with_images, str(tmp_path), environment=dict(os.environ))
    assert ([(code, ANSWER in output) for code, output in outcomes], refusals) == ([(0, True)] * 2, []), outcomes
    assert grids == [[[6, 10]], [[6, 10], [9, 7]], [[6, 10], [9, 7]]]

"""The real Codex, Claude Code and opencode each run a tool for a scripted model, and send its result back.

Each has a home of its own, in a network namespace with only loopback.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from support.engines.engine import plan_for
from support.machines.sealed import in_sealed_network
from support.models import chat_templates
from support.models.tiny import tiny_model
from support.servers.api import Script, model_with, serving
from tandem.cluster.api.errors import ApiError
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


def round_trip(_, program, model, folder, tool, arguments):
    """Run in the namespace. The model omits the call's opening tag and the reasoning's closing tag."""
    subprocess.run(["ip", "link", "delete", "wire"], check=True)
    work, refusals, results = Path(folder) / "work", [], []
    respond = ApiError.response
    ApiError.response = lambda error, scope, *more: (
        refusals.append((scope["method"], str(error))),
        respond(error, scope, *more),
    )[1]
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    call = f"I will use a tool.\n\n<function={tool}>\n{parameters}</function>\n</tool_call>"
    plan = msgspec.structs.replace(plan_for(tiny_model("qwen3", 2).gguf, ctx_size=2048), max_model_len=2**20)
    script, template = Script(), chat_templates.template("qwen3.5")
    tokenizer = template.tokenizer
    with serving(plan, script.front) as api, open(f"{folder}/output", "w+") as output:
        api.service.model = model_with(template)
        options, environment = globals()[program](api.url, model)
        environment |= {"HOME": f"{folder}/home", "PATH": os.environ["PATH"], "PWD": str(work)}
        command = ["timeout", "120", program, *options]
        agent = subprocess.Popen(
            command, cwd=work, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        while agent.poll() is None:
            if script.link.ready(0.05) and isinstance(request := script.hear(), Request):
                prompt = tokenizer.decode(request.prompt, keep_special=True)
                result = prompt.partition(f"<function={tool}>")[2].partition("<tool_response>")[2]
                results += [result] if result else []
                text = call if f'"name": "{tool}"' in prompt and not result else f"</think>{ANSWER}"
                tokens = tokenizer.encode(f"{text}<|im_end|>", add_special=False)
                for token in tokens[:-1]:
                    script.say(request, [token])
                script.say(request, tokens[-1:], finish="stop")
        output.seek(0)
        return agent.returncode, output.read(), [text for method, text in refusals if method == "POST"], results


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

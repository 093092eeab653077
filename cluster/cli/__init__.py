"""The `tandem` command. Each subcommand imports only what it needs, so that `plan` never imports Ray."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tandem.cluster.config import Config, ServerConfig, key_variables
from tandem.cluster.config.request_defaults import RequestDefaults
from tandem.cluster.config.serving import ServingSettings
from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.flags.parser import clean_words, flag_of, parse_command_line, program_of
from tandem.cluster.flags.rules import CommandLine, UnknownFlag, defers
from tandem.cluster.planning.gpu_specs import parse_gpus
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError

_SECRET_FLAGS = ("--api-key", "-hft", "--hf-token")
_HELP = defers("-h --help --usage", "help")
_OWN_FLAGS = {"serve": [_HELP], "plan": [_HELP, defers("--gpus X", "gpus"), defers("--json", "json")]}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line long."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if program_of(words)[0]:
        words.insert(0, "serve")
    parser = _parser(words)
    takes_settings = bool(words) and words[0] in _OWN_FLAGS
    args = parser.parse_args(words[:1] if takes_settings else words)
    _show_warnings()
    try:
        if takes_settings:
            args.line = parse_command_line(words[1:], _OWN_FLAGS[args.command], os.environ)
            if "help" in args.line.deferred:
                parser.parse_args([args.command, "--help"])
            if argv is None and args.command == "serve":
                _take_secrets_off_command_line(args.line)
        return args.run(args) or 0
    except UnknownFlag as error:
        parser.exit(2, f"tandem {args.command}: {error} (see tandem {args.command} --help)\n")
    except (ConfigError, CheckpointError, PlanRefused, StartFailed) as refusal:
        print(f"tandem {args.command}: {refusal}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="tandem", description="Serve a quantised language model over one to eight GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "serve a model behind an OpenAI-style API")
    _add_settings(serve)
    serve.set_defaults(run=_serve)

    plan = command("plan", "show where a model would go and what fits, from its header alone")
    _add_settings(plan)  # `plan` accepts any `serve` command line unchanged.
    plan.add_argument(
        "--gpus",
        help="plan for these GPUs, as in 2x16GiB or 24GiB,16GiB (default: this machine). Colons add a memory speed "
        "and links: 2x24GiB:936GB/s:nvlink,12GiB:360GB/s:pcie3x4. A + begins another machine",
    )
    plan.add_argument("--json", action="store_true", help="print the whole plan as JSON")
    plan.set_defaults(run=_plan)

    bench = command("bench", "measure a running server")
    if "bench" in argv[:1]:
        from tandem.cluster.cli import bench as benchmark

        benchmark.add_arguments(bench)
        bench.set_defaults(run=benchmark.run)

    doctor = command("doctor", "check the driver, the GPUs and the links between them, and say what to fix")
    doctor.add_argument("-dev", "--device", help="as for serve (default: every GPU, else two CPU workers)")
    doctor.set_defaults(run=_doctor)

    deploy = command("deploy", "start a loopback Ray cluster that stays, and run `serve deploy` on it")
    deploy.add_argument("config", help="a Serve config, such as deploy/serve.yaml")
    deploy.set_defaults(run=_deploy)
    undeploy = command("undeploy", "stop the cluster that `tandem deploy` started")
    undeploy.set_defaults(run=_undeploy)
    for each in (deploy, undeploy):
        each.add_argument("--dashboard-port", type=int, default=8265, help="Ray's dashboard (default: %(default)s)")
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """List the settings in --help. They are parsed by `flags.parser`, not by argparse."""
    parser.usage = "%(prog)s [llama-server | vllm serve | ds4-server] [MODEL] [flags]"
    parser.epilog = "The flags of llama-server, vllm serve and ds4 work too; a note names those that have no effect."
    defaults = parser.add_argument_group("defaults for what a request leaves out; they override the model's own")
    groups = dict.fromkeys(RequestDefaults.model_fields, defaults)
    groups |= dict.fromkeys(ServingSettings.model_fields, parser.add_argument_group("several models, sleep and logs"))
    for name, field in ServerConfig.model_fields.items():
        group = groups.get(name, parser)
        flags = sorted([flag_of(name), *ServerConfig.aliases(name)], key=lambda flag: flag.startswith("--"))
        if field.annotation is bool:
            group.add_argument(*flags, action="store_true", help=field.description)
        else:
            group.add_argument(*flags, metavar=name.rpartition("_")[2].upper(), help=field.description)


def _settings(line: CommandLine) -> ServerConfig:
    has_key_flag = bool(line.settings.keys() & {"api_key", "api_key_file"})
    config = ServerConfig.parse(key_variables.take_key_settings(line.program, has_key_flag) | line.settings, flag_of)
    os.environ.update(line.environment)
    if line.note:
        print(f"Note: {line.note}", file=sys.stderr, flush=True)
    return config


def _serve(args: argparse.Namespace) -> None:
    from tandem.cluster.server import serve

    serve(_settings(args.line))


def _plan(args: argparse.Namespace) -> int:
    config, deferred = _settings(args.line), args.line.deferred
    try:
        machines = parse_gpus(deferred["gpus"]) if "gpus" in deferred else None
    except ValueError as error:
        raise ConfigError(f"--gpus: {error}") from None

    gc.disable()  # Importing torch creates many long-lived objects, which are slow to scan.
    from tandem.cluster.cli import plan

    gc.freeze()
    gc.enable()
    return (plan.print_plans if config.has_several_models else plan.print_plan)(config, machines, "json" in deferred)


def _doctor(args: argparse.Namespace) -> int:
    devices = Config.parse({"model": "none", "device": args.device}, flag_of).device

    from tandem.cluster.cli.doctor.report import examine

    faults = 0
    for finding in examine(devices):
        print(finding, flush=True)
        faults += finding.verdict == "fault"
    return 1 if faults else 0


def _deploy(args: argparse.Namespace) -> None:
    from tandem.cluster.cli.deploy import deploy

    deploy(args.config, args.dashboard_port)


def _undeploy(args: argparse.Namespace) -> None:
    from tandem.cluster.cli.deploy import undeploy

    undeploy(args.dashboard_port)


def _take_secrets_off_command_line(line: CommandLine) -> None:
    """Re-execute with secrets in the environment, because Ray and `ps` show the command line."""
    typed = clean_words(sys.argv[1:])
    kept, words = [], iter(typed)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in _SECRET_FLAGS:
            kept.append(word)
        elif not equals:
            next(words)
    if kept != typed:
        program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv[1:])]
        key = {key_variables.OWN: line.settings["api_key"]} if "api_key" in line.settings else {}
        os.execve(sys.executable, [sys.executable, *program, *kept], os.environ | line.environment | key)


def _show_warnings() -> None:
    logger = logging.getLogger("tandem")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("Warning: %(message)s"))
        logger.addHandler(handler)

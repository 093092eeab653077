"""The `tandem` command. Each subcommand imports only what it needs: `plan` never imports Ray."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tandem.cluster.config import Config, ServerConfig
from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.sizes import parse_byte_list
from tandem.placement.wishes import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError

KEY_VARIABLE = "TANDEM_API_KEY"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
        _take_key_off_command_line()
    args = _parser(argv).parse_args(argv)
    _show_warnings()
    try:
        return args.run(args) or 0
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
    _add_settings(serve, ServerConfig)
    serve.set_defaults(run=_serve)

    plan = command("plan", "show where a model would go and what fits, from its header alone")
    _add_settings(plan, ServerConfig)  # so that a `serve` command line can be tried as it is
    plan.add_argument("--gpus", help="plan for these cards, as in 2x16GiB or 24GiB,16GiB (default: this machine)")
    plan.add_argument("--json", action="store_true", help="print the whole plan as JSON")
    plan.set_defaults(run=_plan)

    bench = command("bench", "measure a running server")
    if "bench" in argv[:1]:
        from tandem.cluster import bench as benchmark

        benchmark.add_arguments(bench)
        bench.set_defaults(run=benchmark.run)

    deploy = command("deploy", "start a loopback Ray cluster that stays, and run `serve deploy` on it")
    deploy.add_argument("config", help="a Serve config, such as deploy/serve.yaml")
    deploy.set_defaults(run=_deploy)
    undeploy = command("undeploy", "stop the cluster that `tandem deploy` started")
    undeploy.set_defaults(run=_undeploy)
    for each in (deploy, undeploy):
        each.add_argument("--dashboard-port", type=int, default=8265, help="Ray's dashboard (default: %(default)s)")
    return parser


def _add_settings(parser: argparse.ArgumentParser, kind: type[Config]) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="the same as --model")
    for name, field in kind.model_fields.items():
        flags = sorted([_flag(name), *kind.aliases(name)], key=lambda flag: flag.startswith("--"))
        if field.annotation is bool:
            parser.add_argument(*flags, dest=name, action="store_true", help=field.description)
        else:
            parser.add_argument(*flags, dest=name, metavar=name.rpartition("_")[2].upper(), help=field.description)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _settings(args: argparse.Namespace) -> ServerConfig:
    settings = {name: value for name in ServerConfig.model_fields if (value := getattr(args, name)) is not None}
    if args.model_argument and settings.setdefault("model", args.model_argument) != args.model_argument:
        raise ConfigError(f"two models are named: {settings['model']} and {args.model_argument}")
    key = os.environ.pop(KEY_VARIABLE, None)  # Ray's processes must not inherit it.
    if key is not None:
        settings.setdefault("api_key", key)
    return ServerConfig.parse(settings, _flag)


def _serve(args: argparse.Namespace) -> None:
    from tandem.cluster.server import serve

    serve(_settings(args))


def _plan(args: argparse.Namespace) -> None:
    config = _settings(args)
    try:
        sizes = None if args.gpus is None else parse_byte_list(args.gpus)
    except ValueError as error:
        raise ConfigError(f"--gpus: {error}") from None

    import msgspec

    from tandem.cluster.models import Models, offers_without_ray
    from tandem.cluster.plan_table import render

    models = Models(config)
    if config.model_draft:
        models.load_text()
    plan = models.plan(offers_without_ray(config, sizes))
    print(msgspec.json.encode(plan).decode() if args.json else render(plan))


def _deploy(args: argparse.Namespace) -> None:
    from tandem.cluster.deploy import deploy

    deploy(args.config, args.dashboard_port)


def _undeploy(args: argparse.Namespace) -> None:
    from tandem.cluster.deploy import undeploy

    undeploy(args.dashboard_port)


def _take_key_off_command_line() -> None:
    """Ray publishes its driver's command line, as `ps` does. So start again, with the key in the environment."""
    if sys.argv[1:2] != ["serve"]:
        return
    kept, key = [], None
    words = iter(sys.orig_argv[1:])
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--api-key":
            key = value if equals else next(words, "")
        else:
            kept.append(word)
    if key is not None:
        os.execve(sys.executable, [sys.executable, *kept], os.environ | {KEY_VARIABLE: key})


def _show_warnings() -> None:
    logger = logging.getLogger("tandem")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("Warning: %(message)s"))
        logger.addHandler(handler)


if __name__ == "__main__":
    sys.exit(main())

"""A Ray cluster of two machines, for a function that runs in a sealed network.

The first is that namespace. The second has a network, processes, a host name, shared memory and a session folder of
its own, and a veth link to the first. Neither has a route to anywhere else.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from support.servers.server import Endpoint, eventually

FIRST, SECOND = "198.51.100.1", "198.51.100.2"  # This range is reserved for documentation.

_RAY = [sys.executable, "-P", "-c", "from ray.scripts.scripts import main; main()"]
_SERVE = [sys.executable, "-P", "-c", "from ray.serve.scripts import cli; cli()"]
_DASHBOARD_PORT = 8265
_SMALL = ["--num-cpus=1", f"--object-store-memory={2**27}", "--disable-usage-stats", "--include-log-monitor=false"]
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_SECOND_MACHINE = f"""
set -e; echo; read plugged_in
ip link set lo up; ip address add {SECOND}/24 dev uplink; ip link set uplink up; echo; read head_started
hostname second
mount -t tmpfs none /dev/shm; mount --bind "$1/second" "$1/ray"; mount -t tmpfs none "$1/first-only"
shift; exec "$@" >&2
"""


def environment_for_nodes():
    """Return the tests' environment, changed so that nodes use the addresses that they are given."""
    dropped = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "CUDA_VISIBLE_DEVICES")
    return {name: value for name, value in os.environ.items() if name not in dropped and "PROXY" not in name.upper()}


class TwoNodes:
    """`folder` must have a short path. `first` and `second` add to each node's environment."""

    def __init__(self, folder, gpus_each=0, first=None, second=None):
        assert os.getpid() == 1, "it changes routes and mounts, so is only for a sealed network"
        self._folder, self.api = Path(folder), Endpoint(8000)
        self.first_only = self._folder / "first-only"
        for name in ("ray", "second", "first-only"):
            (self._folder / name).mkdir()
        _ip("route del default")
        (hosts := self._folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {os.uname().nodename} second\n")
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        self._dashboard = Endpoint(_DASHBOARD_PORT, Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip())

        sizes = [*_SMALL, f"--num-gpus={gpus_each}"]
        joining = [*_RAY, "start", "--block", f"--address={FIRST}:6379", f"--node-ip-address={SECOND}", *sizes]
        self._second = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", _SECOND_MACHINE, "sh", self._folder, *joining],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (second or {}),
        )
        self._second.stdout.readline()
        _ip(f"link add name cable type veth peer name uplink netns {self._second.pid}")
        _ip(f"address add {FIRST}/24 dev cable")
        _ip("link set cable up")
        self._let_second_go_on()
        self._second.stdout.readline()
        head = [
            "start",
            "--head",
            "--no-monitor",
            f"--node-ip-address={FIRST}",
            f"--temp-dir={self._folder / 'ray'}",
            *sizes,
        ]
        subprocess.run([*_RAY, *head], env=os.environ | (first or {}), stdout=sys.stderr, check=True)
        self._let_second_go_on()
        eventually(lambda: len(self.addresses()) == 2, 400)

    def addresses(self):
        """Return the addresses of the living nodes, by id."""
        status, answer = self._dashboard.request("/api/v0/nodes")
        nodes = answer["data"]["result"]["result"] if status == 200 else []
        return {node["node_id"]: node["node_ip"] for node in nodes if node["state"] == "ALIVE"}

    def deploy(self, replicas_on=None, **args):
        """Run `serve deploy`, and return Serve's status of the application once it is running or has failed."""
        application = {"name": "tandem", "import_path": "tandem.cluster.app:build", "args": args}
        if replicas_on:
            options = {"num_cpus": 0, "resources": {f"node:{replicas_on}": 0.001}}
            application["deployments"] = [{"name": "Tandem", "ray_actor_options": options}]
        config = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1"}, "applications": [application]}
        (path := self._folder / "serve.yaml").write_text(yaml.safe_dump(config))
        subprocess.run([*_SERVE, "deploy", path, "--address", self._dashboard.url], stdout=sys.stderr, check=True)
        return eventually(self._settled, 900)

    def application(self):
        return self._dashboard.get("/api/serve/applications/")["applications"]["tandem"]

    def replicas(self):
        """Return the replicas' processes on both machines. The namespace holds nothing but the cluster."""
        everyone = psutil.process_iter(["cmdline"])
        return [each for each in everyone if "ServeReplica:tandem:Tandem" in " ".join(each.info["cmdline"] or ())]

    def cut_power_to_second(self):
        """Take the link down and then kill the machine, so that no connection is closed."""
        network = f"/proc/{self._second.pid}/ns/net"
        os.open(network, os.O_RDONLY)  # Otherwise the veth pair and the first machine's address would go with it.
        subprocess.run(["nsenter", f"--net={network}", "ip", "link", "set", "uplink", "down"], check=True)
        self._second.kill()

    def _let_second_go_on(self):
        os.write(self._second.stdin.fileno(), b"\n")

    def _settled(self):
        application = self.application()
        return application["status"] in ("RUNNING", "DEPLOY_FAILED") and application


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)

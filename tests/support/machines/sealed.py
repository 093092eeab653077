"""A network namespace that looks connected, with an address and a default route, but from which nothing can leave.

Every packet in it is recorded. Run as a script, this is the first process inside.
"""

import ctypes
import ipaddress
import json
import os
import runpy
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

ADDRESS = "192.0.2.1"  # This range is reserved for documentation.

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
# Both ends of the veth pair are inside. Without ARP, a packet for any address is sent at once, and so is seen.
_NETWORK = f"""
link set lo up
link add name wire type veth peer name dead-end
link set wire arp off addrgenmode none up
link set dead-end addrgenmode none up
address add {ADDRESS}/24 dev wire
route add default dev wire
"""
_ALL_PROTOCOLS, _IPV4, _IPV6, _TCP, _UDP, _DNS_PORT = 3, 0x0800, 0x86DD, 6, 17, 53
_SOL_PACKET, _PACKET_STATISTICS, _ATTACH_FILTER = 263, 6, 26


def in_sealed_network(function, *arguments, environment):
    """Call `function(packets, *arguments)` in the namespace. Arguments and result are JSON. No process outlives it."""
    trial = ["sh", "-c", '"$@" ip -batch -', "_", *_UNSHARE]
    if (tried := subprocess.run(trial, input=_NETWORK, capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine cannot make a network namespace: {tried.stderr}")
    order = json.dumps([function.__code__.co_filename, function.__name__, arguments])
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    command = [*_UNSHARE, sys.executable, "-P", __file__]
    done = subprocess.run(
        command, input=order, stdout=subprocess.PIPE, text=True, env=environment | {"PYTHONPATH": path}
    )
    assert done.returncode == 0
    return json.loads(done.stdout.splitlines()[-1])


class Packets:
    def __init__(self):
        self._destinations = set()
        self._tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
        self._tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**30)
        self._skip_loopback_tcp()
        threading.Thread(target=self._record, daemon=True).start()

    def beyond_loopback(self):
        """Return the destinations so far. A DNS query on loopback counts, because it would be forwarded."""
        _, dropped = struct.unpack("II", self._tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped, f"{dropped} packets were not seen"
        seen = self._destinations.copy()
        return sorted(f"{host}:{port}" for host, port in seen if not host.is_loopback or port == _DNS_PORT)

    def _skip_loopback_tcp(self):
        """Drop loopback TCP in the kernel, because Python could not keep up with it."""
        load_byte, jump_if_equal, keep_bytes = 0x30, 0x15, 0x06
        program = [(load_byte, 0, 0, 0), (jump_if_equal, 0, 5, 0x45)]  # IPv4 without options,
        program += [(load_byte, 0, 0, 9), (jump_if_equal, 0, 3, _TCP)]  # TCP,
        program += [(load_byte, 0, 0, 16), (jump_if_equal, 0, 1, 127)]  # to 127.0.0.0/8
        program += [(keep_bytes, 0, 0, 0), (keep_bytes, 0, 0, 64)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        self._tap.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))

    def _record(self):
        while True:
            packet, (_, kind, *_) = self._tap.recvfrom(64)
            if kind == _IPV4:
                host, protocol, rest = packet[16:20], packet[9], packet[4 * (packet[0] & 15) :]
            elif kind == _IPV6:
                host, protocol, rest = packet[24:40], packet[6], packet[40:]
            else:
                continue
            port = int.from_bytes(rest[2:4]) if protocol in (_TCP, _UDP) else 0
            self._destinations.add((ipaddress.ip_address(host), port))


if __name__ == "__main__":
    assert os.getpid() == 1, "this is not a namespace of its own"
    file, name, arguments = json.load(sys.stdin)
    subprocess.run(["ip", "-batch", "-"], input=_NETWORK, text=True, check=True)
    print(json.dumps(runpy.run_path(file)[name](Packets(), *arguments)))

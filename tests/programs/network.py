"""Hosts in network namespaces, for the tests that cross a network. Their sockets stay reachable.

Host i has the address 10.77.R.(i + 1) on its interface railR. Each rail is a bridge of its own.
"""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from brokers import SMALL_POOL

PORT = 7461
MIB = 1 << 20


def pattern(size, seed=0):
    """`size` bytes in which no shift or swap goes unseen."""
    return np.arange(seed << 40, (seed << 40) + size // 8, dtype=np.uint64)


def holds(message, size, seed=0):
    with message:
        return np.array_equal(message.numpy()["data"], pattern(size, seed))


def has_all_rails(stats):
    """A link carries messages before every rail has connected, which takes time and descriptors."""
    return all(entry["rails_up"] == stats["fabric"]["rails"] for entry in stats["peers"])


def peer(client, name):
    """A broker's figures for one peer."""
    return next((entry for entry in client.stats()["peers"] if entry["name"] == name), {})


def used_bytes(client):
    return sum(pool["used_bytes"] for pool in client.stats()["pools"])


class Namespace:
    """It lasts for as long as its keeper, which ends with the test's process at the latest."""

    def __init__(self, spawn):
        keeper = spawn(
            ["unshare", "--net", "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not keeper.stdout.readline():
            pytest.skip("needs the right to make network namespaces")
        self.pid = keeper.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.run("ip link set lo up")

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True, timeout=60)

    def drop(self, rule=""):
        """Drop what arrives on the rails and matches `rule`, until `heal`."""
        self.run(
            "nft 'add table inet wall"
            "; add chain inet wall in { type filter hook input priority 0; }"
            f"; add rule inet wall in iifname != lo {rule} drop'"
        )

    def heal(self):
        self.run("nft delete table inet wall")

    def throttle(self, rate):
        self.run(f"tc qdisc add dev rail0 root tbf rate {rate} burst 256k latency 20ms")

    def sent_bytes(self, rail=0):
        """As the kernel counts them."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == f"rail{rail}:")


def make_hosts(brokers, spawn, count, fabric="", rails=1, ini=SMALL_POOL, listen="0.0.0.0"):
    """Namespaces, each with a `.broker` hI that knows the others by name."""
    switch, hosts = Namespace(spawn), [Namespace(spawn) for _ in range(count)]
    for rail in range(rails):
        switch.run(
            f"ip link add name bridge{rail} up type bridge\n"
            + "".join(
                f"ip link add name port{rail}-{i} up master bridge{rail} type veth"
                f" peer name rail{rail} netns {host.pid}\n"
                for i, host in enumerate(hosts)
            )
        )
        for i, host in enumerate(hosts):
            host.run(
                f"ip addr add 10.77.{rail}.{i + 1}/24 dev rail{rail}; ip link set rail{rail} up"
            )
    for i, host in enumerate(hosts):
        peers = "".join(f"[peer.h{j}]\naddress = 10.77.0.{j + 1}\n" for j in range(count) if j != i)
        link = f"listen = {listen}:{PORT}\nprovider = tcp\nkey_file = {brokers.key_file}\n{fabric}"
        host.broker = brokers.start(
            f"{ini}\n[fabric]\n{link}\n{peers}", f"h{i}", prefix=host.prefix
        )
    return hosts

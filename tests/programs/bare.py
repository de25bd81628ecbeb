"""What the tests of ferryd share: a client that speaks the socket's protocol without the library,
so that it can also misbehave, and small tools to look at a broker from outside."""

import contextlib
import errno
import json
import os
import socket
import struct
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest

HELLO, SEGMENT, ALLOC, OPEN, BELL, ATTACH, PARTS, FETCH, STATS, PING, CANCEL = range(1, 12)
MIB = 1 << 20
PATIENCE = 60


def request(kind, fields=b"", tail=b"", serial=1, timeout_ns=0):
    """A struct request of common/wire.h, with its tail."""
    return struct.pack("<IIq40s", kind, serial, timeout_ns, fields) + tail


def block_of(size):
    """The fields of an ALLOC request in the host pool."""
    return struct.pack("<QQI", size, 0, 0)


class Refused(OSError):
    pass


class Connection:
    """Connects, and attaches unless `namespace` is None."""

    def __init__(self, path, namespace="default", name="bare", version=1):
        self.fds = []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        try:
            self.socket.connect(str(path))
            if namespace is not None:
                self.ask(HELLO, struct.pack("<I", version), f"{name}\0{namespace}\0".encode())
                self.cells, self.pool, self.kick = self.fds
        except OSError:
            self.close()
            raise

    def receive(self):
        packet, fds, _, _ = socket.recv_fds(self.socket, 1 << 17, 3)
        self.fds += fds
        if not packet:
            raise ConnectionResetError(errno.ECONNRESET, "the broker hung up")
        if status := struct.unpack_from("<i", packet, 8)[0]:
            raise Refused(-status, packet[40:].rstrip(b"\0").decode())
        return packet

    def ask(self, kind, fields=b"", tail=b"", timeout_ns=PATIENCE * 10**9):
        self.socket.send(request(kind, fields, tail, timeout_ns=timeout_ns))
        return self.receive()

    def allocate(self, size, **options):
        """Returns the offset in the host pool."""
        response = self.ask(ALLOC, block_of(size), **options)
        return struct.unpack_from("<Q", response, 16)[0]

    def stats(self):
        self.ask(STATS)
        with open(self.fds.pop(), "rb") as document:
            return json.load(document)

    def close(self):
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def stats(broker, namespace="default"):
    with Connection(broker.socket, namespace) as connection:
        return connection.stats()


def write_model(path, size=4096):
    data = os.urandom(size)
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)
    return path, data


def ferry(broker, *arguments, namespace="default"):
    """Run the CLI, which must succeed."""
    subprocess.run(
        ["ferry", *map(str, arguments)],
        env=broker.env | {"FERRY_NAMESPACE": namespace},
        check=True,
        timeout=PATIENCE,
    )


def assert_carries(source, destination, folder, size=4096, namespace="default"):
    """A message from a client of one broker reaches a client of the other intact."""
    model, data = write_model(folder / "sent.safetensors", size)
    home = "" if source is destination else f"@{destination.name}"
    ferry(source, "send", f"queue/carried{home}", model, namespace=namespace)
    received = folder / "received.safetensors"
    ferry(destination, "recv", "queue/carried", "--output", received, namespace=namespace)
    assert received.read_bytes().endswith(data)


def get(url):
    """The status and body, straight from the server whatever proxy is configured."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(url, timeout=PATIENCE)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode()


def metrics_url(broker):
    return broker.log.rsplit("metrics are at ", 1)[1].split("/metrics")[0]


def status_bytes(pid, *fields):
    lines = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return sum(int(lines[field].split()[0]) for field in fields) * 1024


def cpu_seconds(broker):
    tasks = Path(f"/proc/{broker.process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def count_descriptors(broker):
    return len(os.listdir(f"/proc/{broker.process.pid}/fd"))


def require_unshare():
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run(["unshare", "-mpif", "true"], capture_output=True).returncode == 0:
            return
    pytest.skip("needs the right to make mount and PID namespaces")

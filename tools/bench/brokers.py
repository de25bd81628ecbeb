"""Real ferryd processes on private sockets and loopback ports, for benchmarks and tests."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FERRY_BUILD", ROOT / "build")).resolve()
SMALL_POOL = "[pool.host]\nsize = 64MiB\n"

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str = "the condition", timeout: float = 60) -> T:
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return value


def has_gpu() -> bool:
    """Whether the driver shows a GPU."""
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU")


class Broker:
    """One ferryd. `ini` follows the name and socket in [broker]; `prefix` wraps the command."""

    def __init__(
        self,
        folder: Path,
        name: str,
        ini: str,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.address: str | None = None
        self.socket = str(folder / "ferryd.sock")
        self.config = folder / "ferryd.ini"
        self.config.write_text(f"[broker]\nname = {name}\nsocket = {self.socket}\n{ini}\n")
        self._log = folder / "ferryd.log"
        self._command = [*prefix, str(BUILD / "bin/ferryd"), "--config", str(self.config)]
        self._env = {**os.environ, **(env or {})}
        self.start()

    def start(self) -> None:
        """Start the broker, or start it again, and wait until it serves."""
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env
            )
        try:
            wait_until(self._serves, f"broker {self.name} to serve", timeout=120)
        except BaseException:
            self.kill()
            raise

    def _serves(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"ferryd ended with {self.process.returncode}:\n{self.log}")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            # A broker listens before it has finished starting, but hangs up only from its loop.
            probe.settimeout(60)
            try:
                probe.connect(self.socket)
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
            except OSError:
                return False
            return True

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def env(self) -> dict[str, str]:
        """An environment in which clients find this broker, and the shell finds `ferry`."""
        path = f"{BUILD / 'bin'}:{os.environ['PATH']}"
        return {**os.environ, "FERRY_SOCKET": self.socket, "PATH": path}

    def ferry(self, *arguments: object, timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Run the CLI against this broker, whatever its exit status."""
        command = [str(BUILD / "bin/ferry"), *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=timeout, check=False
        )

    def stats(self) -> Any:
        result = self.ferry("stats", "--json")
        if result.returncode:
            raise RuntimeError(result.stderr)
        return json.loads(result.stdout)

    def stop(self) -> int:
        """End the broker with SIGTERM, and return its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Brokers:
    """Starts brokers, and on leaving its `with` block stops them and removes their files."""

    def __init__(self) -> None:
        # Not under $TMPDIR, whose length may exceed what a socket's path allows.
        self.folder = Path(tempfile.mkdtemp(prefix="ferry-", dir="/tmp"))
        self.key_file = self.folder / "cluster.key"
        self.key_file.touch(mode=0o600)
        self.key_file.write_bytes(os.urandom(32))
        self.started: list[Broker] = []
        self._port_holders: list[socket.socket] = []

    def reserve_port(self) -> int:
        """A TCP port of 127.0.0.1 that only a server that asks for it by number can take."""
        holder = socket.socket()
        self._port_holders.append(holder)
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def start(self, ini: str = SMALL_POOL, name: str = "local", **options: Any) -> Broker:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.started.append(Broker(folder, name, ini, **options))
        return self.started[-1]

    def cluster(
        self, count: int = 2, ini: str | Sequence[str] = SMALL_POOL, fabric: str = ""
    ) -> list[Broker]:
        """Brokers b0, b1 and so on, peers over TCP. `ini` may be a text for each of them."""
        addresses = [f"127.0.0.1:{self.reserve_port()}" for _ in range(count)]
        texts = [ini] * count if isinstance(ini, str) else ini
        for index, (text, address) in enumerate(zip(texts, addresses, strict=True)):
            link = f"listen = {address}\nprovider = tcp\nkey_file = {self.key_file}\n{fabric}"
            peers = "".join(
                f"[peer.b{peer}]\naddress = {addresses[peer]}\n"
                for peer in range(count)
                if peer != index
            )
            self.start(f"{text}\n[fabric]\n{link}\n{peers}", f"b{index}").address = address
        return self.started[-count:]

    def __enter__(self) -> Brokers:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            for broker in self.started:
                broker.stop()
        finally:
            for broker in self.started:
                broker.kill()
            for holder in self._port_holders:
                holder.close()
            shutil.rmtree(self.folder)

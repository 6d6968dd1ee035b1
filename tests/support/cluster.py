"""Hosts on one machine: network namespaces on a bridge, each with its own mounts, and torchrun on each.

It runs under scripts/offline, whose namespace holds the bridge.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from support.commands import run
from support.paths import ROOT
from support.servers import free_port, require_offline

BRIDGE = "hosts"
RANKS_A_HOST = 2


class Host:
    """It sees its own `disk` at `local`, where every other host sees another."""

    def __init__(self, number, disk, local):
        self.address, self.disk, self._wire = f"10.9.0.{number}", disk, f"wire{number}"
        disk.mkdir()
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && echo && exec cat', disk, local],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.inside = ["nsenter", "--target", str(self._holder.pid), "--net", "--mount"]
        run("ip", "link", "add", self._wire, "type", "veth", "peer", "name", "eth0", "netns", self._holder.pid)
        run("ip", "link", "set", self._wire, "master", BRIDGE, "up")
        script = f"ip link set lo up && ip address add {self.address}/24 dev eth0 && ip link set eth0 up"
        run(*self.inside, "sh", "-c", script)

    def connect(self, is_connected):
        """Off the bridge, its packets vanish without a sign."""
        run("ip", "link", "set", self._wire, *(["master", BRIDGE] if is_connected else ["nomaster"]))

    def kill_all(self):
        """torchrun puts each rank in a session of its own, so they are found by their network."""
        own = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if process != self._holder.pid and os.readlink(f"/proc/{process}/ns/net") == own:
                    os.kill(process, signal.SIGKILL)

    def close(self):
        self.kill_all()
        run("ip", "link", "delete", self._wire)
        self._holder.communicate()


class Cluster:
    def __init__(self, folder):
        require_offline()
        self.folder, self.local, self._hosts, self._jobs = folder, folder / "local", [], []
        self.local.mkdir()
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")

    def new_host(self):
        number = len(self._hosts) + 1
        self._hosts.append(Host(number, self.folder / f"disk{number}", self.local))
        return self._hosts[-1]

    def start(self, hosts, script, *arguments):
        """The script gets a folder for its ranks' notes before its arguments."""
        self._jobs.append(Job(hosts, self.folder / f"job{len(self._jobs)}", script, arguments))
        return self._jobs[-1]

    def close(self):
        for job in self._jobs:
            job.kill()
        for host in self._hosts:
            host.close()
        run("ip", "link", "delete", BRIDGE)


class Job:
    def __init__(self, hosts, notes, script, arguments):
        self._hosts, self._notes, self._agents = hosts, notes, []
        notes.mkdir()
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests")}
        meeting = [f"--master-addr={hosts[0].address}", f"--master-port={free_port()}", f"--nnodes={len(hosts)}"]
        for number, host in enumerate(hosts):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS_A_HOST}"]
            words = [*host.inside, *torchrun, *meeting, f"--node-rank={number}", script, notes, *arguments]
            with (notes / f"log{number}").open("w") as log:
                self._agents.append(
                    subprocess.Popen(map(str, words), env=os.environ | variables, stdout=log, stderr=log)
                )

    def tell(self, topic):
        (self._notes / topic).touch()

    def notes_on(self, topic, seconds=240):
        """Waits for that of each rank."""
        files = [self._notes / f"{topic}.{rank}" for rank in range(RANKS_A_HOST * len(self._hosts))]
        deadline = time.monotonic() + seconds
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline or any(agent.poll() for agent in self._agents):
                logs = "\n".join(log.read_text()[-4000:] for log in sorted(self._notes.glob("log*")))
                raise AssertionError(f"{[file.name for file in files if not file.exists()]} never came:\n{logs}")
            time.sleep(0.02)
        return [json.loads(file.read_text()) for file in files]

    def kill(self):
        for host in self._hosts:
            host.kill_all()
        for agent in self._agents:
            agent.wait()

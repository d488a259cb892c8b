"""A real Slurm of two nodes on this machine, with two GPUs each. It needs root.

It has its own network, process ids, mounts and host names, so no port clashes and nothing outlives it.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.programs import require_program
from tests.support.waiting import wait_until

NODES = {"n1": 17001, "n2": 17002}
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--cgroup")
# Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as an address.
_START = """
set -e
ip link set lo up && ip addr add 127.0.0.2/8 dev lo
hostname login && mount --bind hosts /etc/hosts
if [ "$TRACKING" = cgroup ]; then
  {mount_freezer}
  own=/sys/fs/cgroup/freezer/$(basename $PWD)  # Another cluster may be running, with the same node names and job ids.
  mkdir $own && mount --bind $own /sys/fs/cgroup/freezer
fi
munged --force --socket=$PWD/munge.sock --key-file=$PWD/munge.key --pid-file=$PWD/munge.pid \\
  --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld
for node in n1 n2; do unshare --uts sh -c "hostname $node && exec slurmd -N $node"; done
touch started
while true; do sleep 3600 & wait; done
"""
_MOUNT_FREEZER = "mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/freezer && mount -t cgroup -o freezer none /sys/fs/cgroup/freezer"  # noqa: E501


def _works(script):
    return subprocess.run(["unshare", *_NAMESPACES, "--fork", "sh", "-c", script], capture_output=True).returncode == 0


class Slurm:
    """Where it can, it tracks processes by cgroup as real sites do, and so kills all that a step leaves behind."""

    def __init__(self):
        for program in ("slurmctld", "slurmd", "srun", "munged", "ip", "nsenter"):
            require_program(program)
        if os.geteuid() or not _works("mount -t proc none /proc"):
            pytest.skip("a real Slurm needs root, and the right to make namespaces")
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # Short, since it holds sockets.
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._tracking = "cgroup" if _works(_MOUNT_FREEZER) else "linuxproc"
        self._configure()
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c"]
        self._process = subprocess.Popen(
            [*command, _START.format(mount_freezer=_MOUNT_FREEZER)],
            cwd=self.folder,
            env={**os.environ, **self.env, "TRACKING": self._tracking},
        )
        wait_until((self.folder / "started").exists, "Slurm's daemons")
        (self._init,) = psutil.Process(self._process.pid).children()
        wait_until(lambda: self.ask("sinfo", "--noheader", "--states=idle", "--format=%D") == "2", "idle nodes")

    def inside(self, folder):
        """The words that run a command on the login node."""
        return ["nsenter", f"--target={self._init.pid}", *_NAMESPACES, "env", f"--chdir={folder}"]

    def ask(self, *command):
        words = [*self.inside(self.folder), *map(str, command)]
        return subprocess.run(words, env={**os.environ, **self.env}, capture_output=True, text=True).stdout.strip()

    def wait_for_jobs(self):
        wait_until(lambda: not self.ask("squeue", "--noheader"), "Slurm's jobs to end", timeout_s=250)

    def close(self):
        self.ask("scancel", "--user=root")
        self.wait_for_jobs()
        self.ask("sh", "-c", "kill $(cat n1.pid n2.pid); sleep 1; umount /sys/fs/cgroup/freezer")
        self.ask("find", f"/sys/fs/cgroup/freezer/{self.folder.name}", "-type", "d", "-delete")
        self._init.kill()
        self._process.wait()
        shutil.rmtree(self.folder)

    def _configure(self):
        folder = self.folder
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "login(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.sock",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmctldLogFile": folder / "controller.log",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdLogFile": folder / "%n.log",
            "MailProg": "/bin/true",
            "ProctrackType": f"proctrack/{self._tracking}",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "ReturnToService": 2,
            "GresTypes": "gpu",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={name} NodeAddr=127.0.0.1 Port={port} CPUs=16 Gres=gpu:2" for name, port in NODES.items()]
        (folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES State=UP\n"]))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in ("localhost", "login", *NODES)))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("state", *NODES):
            (folder / name).mkdir()
        for name in ("gpu0", "gpu1"):
            (folder / name).symlink_to("/dev/null")

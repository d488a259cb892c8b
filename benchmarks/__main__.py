"""python -m benchmarks [--repeats N] [PART ...]. It moves itself into a network namespace with only loopback."""

import argparse
import compileall
import os
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks import advice, cards, faults, overhead, peers, scale
from tests.support.lab import ROOT
from tests.support.trackers import MLflowServer

PARTS = {
    "peers": peers.run,
    "cards": cards.energy,
    "causes": cards.idle_causes,
    "healthy": advice.healthy,
    "long": peers.long_job,
    "overhead": overhead.run,
    "events": overhead.cuda_events,
    "trainer": overhead.trainer,
    "reading": scale.reading,
    "size": scale.size,
    "memory": scale.memory,
    "server": scale.server_load,
    "faults": faults.run,
    "soak": faults.long_soak,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not os.environ.get("BENCHMARK_ISOLATED"):
        command = [
            "unshare",
            "--net",
            *["--map-root-user"] * bool(os.geteuid()),
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
        ]
        os.execvpe(
            "unshare",
            [*command, sys.executable, "-m", "benchmarks", *sys.argv[1:]],
            {**os.environ, "BENCHMARK_ISOLATED": "1"},
        )
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", RAY_USAGE_STATS_ENABLED="0", WANDB_MODE="offline"
    )
    compileall.compile_dir(ROOT / "itwin_profile", quiet=1)  # As pip has done for the peers.
    print(
        f"Simulated driver, {os.cpu_count()} cores, Python {sys.version.split()[0]}, network: {[name for _, name in socket.if_nameindex()]}\n"
    )
    with tempfile.TemporaryDirectory() as root:
        server = MLflowServer(Path(root, "mlflow.db")).start()
        try:
            for name in options.parts or PARTS:
                print(f"## {name}\n", flush=True)
                PARTS[name](Path(root), server, options.repeats)
        finally:
            server.stop()


if __name__ == "__main__":
    main()

"""Reading long and wide jobs, the sampler's memory over a million samples, and one server under many ranks."""

import sys
import threading
import time

import numpy as np
import psutil

from benchmarks.bench import new_lab, print_table
from itwin_profile.recording.samples import ROW_MARK
from itwin_profile.recording.tallies import COLUMNS, LINE, RECORD
from itwin_profile.sampler.protocol import Span
from itwin_profile.sampler.tallies import tally_period_s
from tests.support.fake_clock import AUGMENT, BACKWARD, FORWARD, LOADING, OPTIMIZER, START, Job, Run
from tests.support.recordings import write_call

SHAPES = {
    "8 GPUs, 0.7 days": (8, 60_480),
    "8 GPUs, 7 days": (8, 604_800),
    "102 ranks, 1 h": (102, 3600),
    "1,024 ranks, 1 h": (1024, 3600),
}
LINES = [(LINE, "host", f"function_{line}", f"train.py:{line}", "") for line in range(40)]
LINES_IN_A_TALLY = 10
# From a small parent: a child's peak memory starts at that of the process that forked it.
TIMED = """
    import resource, subprocess, sys, time
    from scripted import tell
    started_at = time.monotonic()
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    tell(seconds=time.monotonic() - started_at, peak_MB=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""
# The sampler's own objects on a clock that runs as fast as it can, with a logger attached.
MILLION_SAMPLES = """
    import os, time, psutil
    from itwin_profile.backends import Status
    from itwin_profile.backends.base import Sensor
    from itwin_profile.common.ranks import JobIdentity, Rank
    from itwin_profile.delivery.cursor import RecordingCursor
    from itwin_profile.sampler import recorder as module
    from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule
    from itwin_profile.sampler.protocol import Begin, SamplerConfig
    from itwin_profile.settings import Settings
    from scripted import tell

    settings = Settings.resolve(dict(probing_interval=0.1, warmup_time=0))
    recorder = module.Recorder(SamplerConfig(settings, Rank(), JobIdentity("job"), "call", os.getpid(), "", read_gpus=False), print)
    history = recorder.devices._histories[0] = recorder.devices._new_history(0)
    cursor, now, memory_MB = RecordingCursor.of_writer(recorder.writer, recorder.begin(Begin(1.0, time.time()))), 1.0, []
    recorder._host.read = lambda reading=recorder._host.read(): reading
    module.time, schedule = type("Clock", (), dict(monotonic=staticmethod(lambda: now))), SensorSchedule(history)
    for sample in range(1, 10**6 + 1):
        now += 0.1
        values = {Sensor.COUNTER: 300 * now, Sensor.UTILIZATION: 90}
        schedule.observe(now, [RawReading(each, now, 0, values.get(each, 300)) for each in Sensor])
        history.add_status(now, Status(300, 1000))
        if sample % 50 == 0:
            recorder.advance()
        if sample % 500 == 0:
            for _ in cursor.batches(has_ended=False): pass
        if sample % 10**5 == 0:
            memory_MB.append(psutil.Process().memory_full_info().pss / 1e6)
    tell(memory_MB=memory_MB, delivered=cursor.position[1])
"""


def timed(lab, *arguments):
    command = [sys.executable, "-m", "itwin_profile", *arguments]
    told = lab.run(TIMED, *command).told
    return f"{told['seconds']:.1f} s, {told['peak_MB']:.0f} MB"


def made_up_tallies(seconds):
    """As often as the sampler writes them."""
    times_s = [0.0]
    while (at := times_s[-1] + tally_period_s(times_s[-1])) <= seconds:
        times_s.append(at)
    records = np.zeros((len(times_s) - 1) * LINES_IN_A_TALLY, COLUMNS)
    records["elapsed_s"], records["mark"] = np.repeat(times_s[1:], LINES_IN_A_TALLY), ROW_MARK
    records["series"] = np.arange(len(records)) % len(LINES)
    each_s = np.repeat(np.diff(times_s), LINES_IN_A_TALLY) / LINES_IN_A_TALLY
    records["amounts"] = np.outer(each_s, [1, 0, 1, 0.5, 0])
    return records.tobytes()


def size(root, server, repeats, seconds=9000, settled_s=8000):
    """The sampler on the fake clock: steps at five lines, and epochs of ten minutes with a phase inside."""
    step = [(0.06, 1, site) for site in (LOADING, AUGMENT, FORWARD, BACKWARD, OPTIMIZER)]
    job = Job("h100").repeat(seconds, *step, (0.1, 0, LOADING), counts=(32, 0, 0))
    for number, start in enumerate(START + np.arange(0.0, seconds - 600 + 1, 600)):
        job.spans.append(Span(("epoch", "validation"), number, start + 540, start + 599, 0, 0, 0))
        job.spans.append(Span(("epoch",), number, start, start + 599.5, 0, 0, 0))
    (stream,) = Run(root / "size", job, checks=False).recording.calls

    # Tallies are at their rarest by then. The other files are taken at their mean, which overstates them.
    late_bytes = (stream.tallies()[0]["elapsed_s"] > settled_s).sum() * RECORD.size
    bytes_per_s = {"tallies": late_bytes / (seconds - settled_s)}
    for name in ("samples", "events", "profile"):
        bytes_per_s[name] = getattr(stream.files, name).stat().st_size / seconds
    bytes_per_s["in all"] = sum(bytes_per_s.values())
    print_table(["", "MB a GPU-day"], [[name, f"{rate * 86400 / 1e6:.1f}"] for name, rate in bytes_per_s.items()])


def reading(root, server, repeats):
    rows, random = [], np.random.default_rng(0)
    for name, (ranks, seconds) in SHAPES.items():
        with new_lab(root) as lab:
            for rank in range(ranks):
                load = random.uniform(0, 100, seconds)
                naming = [{"event": "tally", "number": number, "name": name} for number, name in enumerate(LINES)]
                files = write_call(lab.savedir / "job", rank, ranks, seconds, 70 + 5 * load, load, extra_events=naming)
                files.tallies.write_bytes(made_up_tallies(seconds))
            times = [timed(lab, "summary", "--json"), timed(lab, "report")]
            rows.append([name, *times, f"{(lab.folder / 'job.html').stat().st_size / 1e6:.1f} MB"])
    print_table(["Job", "`summary`", "`report`", "Report file"], rows)


def memory(root, server, repeats):
    with new_lab(root) as lab:
        told = lab.start(MILLION_SAMPLES).finish(timeout_s=900).told
    first, *_, last = told["memory_MB"]
    print(
        f"Sampler PSS: {first:.1f} MB after 100,000 samples, {last:.1f} MB after a million ({told['delivered']:,} delivered)\n"
    )


def server_load(root, server, repeats, ranks=64, rounds=6):
    """Each rank sends what a sampler sends: five samples of nine values, and its position, every 5 s."""
    from itwin_profile.loggers.entries import Metrics, Tags
    from itwin_profile.loggers.mlflow.client import connect
    from itwin_profile.loggers.mlflow.writer import RunWriter

    clients, latencies_s = [connect(server.uri) for _ in range(ranks)], []
    writers = [RunWriter(client, client.create_run("0", None, 0, {})) for client in clients]

    def rank(number):
        for turn in range(rounds):
            time.sleep(max(started_at + 5 * (turn + number / ranks) - time.monotonic(), 0))
            points = [Metrics({f"key_{key}": 1.0 for key in range(9)}, 5 * turn + n, 5000 * turn + n) for n in range(5)]
            sent_at = time.monotonic()
            writers[number].write([*points, Tags({"position": str(turn)})])
            latencies_s.append(time.monotonic() - sent_at)

    def server_cpu_s():
        process = psutil.Process(server.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(ranks)]
    started_at, cpu_before_s = time.monotonic(), server_cpu_s()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    cpu_s, seconds = server_cpu_s() - cpu_before_s, time.monotonic() - started_at
    middle_ms, tail_ms = 1e3 * np.percentile(latencies_s, [50, 99])
    print(
        f"{ranks} ranks: {len(latencies_s) / seconds:.1f} requests/s, {1e3 * cpu_s / len(latencies_s):.1f} ms of server CPU each "
        f"({100 * cpu_s / seconds:.0f}% of a core); latency {middle_ms:.0f} ms, 99th percentile {tail_ms:.0f} ms\n"
    )

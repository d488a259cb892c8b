"""What the product costs inside the training process."""

from benchmarks.bench import new_lab, print_table, spread
from tests.support.cuda import SCRIPTS, CudaLab
from tests.support.recordings import write_call

IMPORTS = """
    import time
    start = time.perf_counter()
    import itwin_profile
    root = time.perf_counter()
    from itwin_profile import measure_gpu_utilization
    decorator = time.perf_counter()
    from scripted import tell
    tell(root_ms=1e3 * (root - start), decorator_ms=1e3 * (decorator - start))
"""
MARKS = """
    import timeit
    from itwin_profile import GPUMonitor, phase, step
    from scripted import tell
    with GPUMonitor():
        statements = dict(phase_us="with phase('step'): pass", step_us="step(samples=32)")
        tell(**{key: timeit.timeit(code, number=10**6, globals=globals()) for key, code in statements.items()})
"""
# The same loop before the hooks are there, and with them at work. The fastest lap of each has the least noise.
HOOKS = """
    import timeit, torch
    from itwin_profile import GPUMonitor
    from scripted import tell

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            pass

    optimizer = Optimizer([torch.ones(1, requires_grad=True)], {})
    loader = torch.utils.data.DataLoader([torch.ones(1)] * 1000, 2)

    def step_us():
        return min(timeit.repeat(lambda: [optimizer.step() for _ in loader], number=1, repeat=100)) * 1e6 / len(loader)

    bare_us = step_us()
    with GPUMonitor():
        tell(hooks_us=step_us() - bare_us)
"""
# Comparing the speed of two runs cannot resolve 0.5% on a shared machine. This counts the time in which a
# thread that always wants the interpreter does not run: to the monitor's thread, or to anything else.
GIL_BOUND = """
    import time, mlflow, simgpu
    from itwin_profile import GPUMonitor
    from scripted import tell

    def lost_percent(seconds):
        wall, cpu = time.perf_counter(), time.thread_time()
        while time.perf_counter() - wall < seconds:
            sum(number * number for number in range(1000))
        return 100 * (1 - (time.thread_time() - cpu) / (time.perf_counter() - wall))

    with mlflow.start_run():
        alone = lost_percent(8)
        with GPUMonitor():
            first = lost_percent(15)
        simgpu.boards()[0].step[0].util = 50  # A partly idle GPU has the stack sampled densely at first.
        with GPUMonitor():
            partly = lost_percent(15)
    tell(first_percent=first - alone, partly_percent=partly - alone)
"""
BUSY_CORES = """
    import os, subprocess, sys, time, mlflow
    from itwin_profile import GPUMonitor
    from scripted import tell

    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    with mlflow.start_run() as run, GPUMonitor():
        start = time.monotonic()
        while "gpu_power_W" not in mlflow.get_run(run.info.run_id).data.metrics:
            time.sleep(0.5)
        tell(live_s=time.monotonic() - start)
    for hog in hogs:
        hog.kill()
"""
CALLS = """
    import os, time
    from itwin_profile import GPUMonitor
    from itwin_profile.loggers import MLFlowLogger
    from scripted import tell

    def call_s(**settings):
        start = time.monotonic()
        with GPUMonitor(MLFlowLogger(), **settings):
            pass
        return time.monotonic() - start

    tell(own_run_s=max(call_s() for _ in range(12)), after_day_s=call_s(job_id="day"))
    os._exit(0)  # Finalizing is not what this measures.
"""
LATER_CALLS = """
    import os, statistics, time
    from itwin_profile import measure_gpu_utilization
    from itwin_profile.loggers import MLFlowLogger
    from scripted import tell

    class Trainer:
        logger = MLFlowLogger(tracking_uri="sqlite:///mlflow.db")

        @measure_gpu_utilization
        def train(self):
            time.sleep(0.5)

    def added_s():
        start = time.monotonic()
        Trainer().train()
        return time.monotonic() - start - 0.5

    first_s, *later_s = (added_s() for _ in range(11))
    tell(first_call_s=first_s, later_call_s=statistics.median(later_s))
    os._exit(0)
"""
ROWS = {
    "`import itwin_profile`, ms": "root_ms",
    "The same with the decorator, ms": "decorator_ms",
    "`with phase(...)`, µs": "phase_us",
    "`step(...)`, µs": "step_us",
    "Counting a step and its batch with no edit, µs": "hooks_us",
    "Time lost by a GIL-bound loop in its first 15 s, %": "first_percent",
    "The same beside a partly idle GPU, %": "partly_percent",
    "First point on the server, with two busy loops a core, s": "live_s",
    "The slowest of 12 empty calls, each on a run of its own, s": "own_run_s",
    "An empty call after one of 24 h in the same job, s": "after_day_s",
    "Added to the first call of 0.5 s, with a new SQLite store, s": "first_call_s",
    "Added to each later one, s": "later_call_s",
}


def run(root, server, repeats):
    results = []
    for _ in range(repeats):
        with new_lab(root, server) as lab:
            lab.gpus()
            write_call(lab.savedir / "day", seconds=86400)
            results.append(
                {
                    key: value
                    for script in (IMPORTS, MARKS, HOOKS, GIL_BOUND, BUSY_CORES, CALLS, LATER_CALLS)
                    for key, value in lab.run(script).told.items()
                }
            )
    print_table(
        ["", "Median (range)"], [[title, spread([each[key] for each in results])] for title, key in ROWS.items()]
    )


def trainer(root, server, repeats):
    """`TorchTrainer` beside a plain loop: on the CPU, where the host's time is all there is, and on CUDA."""
    results = {"On the CPU": [], "On CUDA": []}
    for _ in range(repeats):
        with new_lab(root) as lab:
            results["On the CPU"].append(lab.run_program("cuda/trainer_speed.py").told)
        with new_lab(root) as lab:
            job = CudaLab(lab).python(SCRIPTS / "trainer_speed.py")
            results["On CUDA"].append({**job.process.told, "findings": job.kinds})
    rows = [
        [
            where,
            spread([told["plain_step_ms"] for told in own]),
            spread([told["slower_percent"] for told in own]),
            sorted({kind for told in own for kind in told.get("findings", ())}),
        ]
        for where, own in results.items()
    ]
    print_table(["", "A plain step, ms", "Ours is slower by, %", "Findings"], rows)


def cuda_events(root, server, repeats):
    """On the CUDA build of torch, with this machine's GPU or else a simulated one."""
    results = []
    for _ in range(repeats):
        with new_lab(root) as lab:
            results.append(CudaLab(lab).python(SCRIPTS / "step_cost.py").process.told)
    titles = {
        "Counting a step and its batch, µs": "counting_us",
        "The same with CUDA events, µs": "timing_us",
        "One of the first 16 steps, which are all timed, µs": "first_us",
    }
    print_table(
        ["", "Median (range)"], [[title, spread([told[key] for told in results])] for title, key in titles.items()]
    )

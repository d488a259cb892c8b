"""What the product costs inside the training process."""

from benchmarks.bench import new_lab, print_table, spread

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
# Comparing the speed of two runs cannot resolve 0.5% on a shared machine. This counts the time in which a
# thread that always wants the interpreter does not run: to the monitor's thread, or to anything else.
GIL_BOUND = """
    import time, mlflow
    from itwin_profile import GPUMonitor
    from scripted import tell

    def lost_percent(seconds):
        wall, cpu = time.perf_counter(), time.thread_time()
        while time.perf_counter() - wall < seconds:
            sum(number * number for number in range(1000))
        return 100 * (1 - (time.thread_time() - cpu) / (time.perf_counter() - wall))

    with mlflow.start_run():
        alone = lost_percent(10)
        with GPUMonitor():
            first = lost_percent(20)
            time.sleep(40)
            then = lost_percent(20)
    tell(first_percent=first - alone, then_percent=then - alone)
"""
ROWS = {
    "`import itwin_profile`, ms": "root_ms",
    "The same with the decorator, ms": "decorator_ms",
    "`with phase(...)`, µs": "phase_us",
    "`step(...)`, µs": "step_us",
    "Time lost by a GIL-bound loop in its first 20 s, %": "first_percent",
    "The same from 60 s to 80 s, %": "then_percent",
}


def run(root, server, repeats):
    results = []
    for _ in range(repeats):
        with new_lab(root, server) as lab:
            lab.gpus()
            results.append(
                {key: value for script in (IMPORTS, MARKS, GIL_BOUND) for key, value in lab.run(script).told.items()}
            )
    print_table(
        ["", "Median (range)"], [[title, spread([each[key] for each in results])] for title, key in ROWS.items()]
    )

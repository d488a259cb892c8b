"""Accuracy and cost of each tool, on the same jobs. Runs are interleaved, and one seed serves all tools."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import new_lab, print_table, spread, start_job
from benchmarks.tools import TOOLS


def measure(root, server, tool, seconds, seed, card="h100"):
    with new_lab(root, server) as lab:
        (board,) = lab.gpus(card=card)
        job = start_job(lab, tool, seconds, seed)
        job.finish(timeout_s=seconds + 240)
        told = {**job.told, "exit_s": time.monotonic() - job.told["exiting_at"]}
        if "steady_to" in told:
            requests = [at for at in lab.proxy.request_times if told["steady_from"] <= at <= told["steady_to"]]
            told["requests_per_5_s"] = 5 * len(requests) / (told["steady_to"] - told["steady_from"])
        told["lost_percent"] = 100 * board.lost_joules / told["true_J"]
        told["error_percent"] = told["energy_J"] and 100 * abs(told["energy_J"] / told["true_J"] - 1)
        return told


def run(root, server, repeats):
    tools = list(TOOLS)
    results = {(tool, seconds): [] for tool in tools for seconds in (30, 3)}
    for seed in range(repeats):
        for tool, seconds in results:
            results[tool, seconds].append(measure(root, server, tool, seconds, seed))
    columns = {
        "Energy error, 30 s job, %": (30, "error_percent", 2),
        "Energy error, 3 s job, %": (3, "error_percent", 2),
        "Added to the 30 s call, s": (30, "added_s", 3),
        "Added to the 3 s call, s": (3, "added_s", 2),
        "Exit after the 30 s call, s": (30, "exit_s", 1),
        "Steady CPU, % of a core": (30, "cpu_percent", 2),
        "CPU in all of the 30 s, s": (30, "cpu_s", 2),
        "Added PSS, MB": (30, "memory_MB", 0),
        "Requests per 5 s": (30, "requests_per_5_s", 1),
    }
    print_table(
        ["", *tools],
        [
            [title, *(spread([told[key] for told in results[tool, seconds]], digits) for tool in tools)]
            for title, (seconds, key, digits) in columns.items()
        ],
    )


def long_job(root, server, repeats):
    """Our cost falls as a call gets older. To save time, these jobs all run at once."""
    tools = ("itwin_profile", "itwinai")
    with ThreadPoolExecutor(len(tools) * repeats) as pool:
        jobs = {
            tool: [pool.submit(measure, root, server, tool, 300, seed) for seed in range(repeats)] for tool in tools
        }
    cpu = [spread([job.result()["cpu_percent"] for job in jobs[tool]]) for tool in tools]
    print_table(["", *tools], [["CPU from 200 s to 300 s, % of a core", *cpu]])

"""Whole jobs on the fake clock, drawn from a seed: ranks in step, a start-up, causes of idle time, a tail and a gap."""

import math
import random

from itwin_profile.recording.lines import START_UP, WAITING_FOR_RANKS, CodeLocation
from itwin_profile.settings import Settings
from tests.support.fake_clock import AUGMENT, BACKWARD, FORWARD, HOST, LOADING, SAVING, START, Job, Run
from tests.support.rules import JobTruth

IMPORTS = CodeLocation("host", START_UP, "train.py:1")
COLLECTIVE = CodeLocation("collective", WAITING_FOR_RANKS, "train.py:10")
_FINDINGS = {LOADING: "input_bound", AUGMENT: "host_bound", SAVING: "checkpoint_bound"}
_SPIN_OVER_IDLE_W = 1.2


def run_drawn_job(savedir, seed):
    """Returns the summary and the truth."""
    draw = random.Random(seed)
    card = draw.choice(["h100", "a100", "v100", "geforce"])
    jobs = [Job(card) for _ in range(draw.choice([1, 1, 2, 3]))]
    causes = set()

    def on_one_rank(seconds, site):
        """The other ranks spin in a collective meanwhile."""
        for job in jobs[1:]:
            job.add(seconds, 1, COLLECTIVE, _SPIN_OVER_IDLE_W * job.card.idle_watts)
        jobs[0].add(seconds, 0, site)

    imports_s = draw.uniform(0.5, 8)
    for job in jobs:
        job.add(imports_s, 0, IMPORTS)
    if draw.random() < 0.4:
        on_one_rank(draw.uniform(2, 20), HOST)
        causes.add("slow_startup")

    step_s = math.exp(draw.uniform(math.log(0.02), math.log(1.5)))
    stalls = {site: step_s * draw.uniform(0.05, 1.5) for site in _FINDINGS if draw.random() < 0.3}
    is_uneven = len(jobs) > 1 and bool(stalls) and draw.random() < 0.5
    causes |= {_FINDINGS[site] for site in stalls}
    if stalls:
        causes |= {"straggler", "waiting", "unexplained_idle"} if is_uneven else {"unexplained_idle"}
    end = jobs[0].end + draw.uniform(15, 30)
    while jobs[0].end < end:
        jitter = draw.uniform(0.9, 1.1)
        for site, seconds in stalls.items():
            if is_uneven:
                on_one_rank(jitter * seconds, site)
            else:
                for job in jobs:
                    job.add(jitter * seconds, 0, site)
        for job in jobs:
            job.add(jitter * step_s / 3, 1, FORWARD).add(jitter * step_s * 2 / 3, 1, BACKWARD)
            job.steps.append((job.end - 1e-6, (32, 0, 0)))

    if draw.random() < 0.3:
        on_one_rank(saving_s := draw.uniform(1, 20), SAVING)
        causes |= {"checkpoint_bound", "waiting"}
        if saving_s > Settings().stall_timeout:
            causes.add("stalled")
    faults = {}
    if draw.random() < 0.25:
        gap_start = draw.uniform(START + 1, jobs[0].end - 8)
        faults["lost"] = (gap_start, gap_start + draw.uniform(1, 6))
    has_events = draw.random() < 0.7
    for rank, job in enumerate(jobs):
        run = Run(savedir, job, seed + rank, rank=rank, world_size=len(jobs), has_events=has_events, **faults)
    return run.summary, JobTruth(sum(job.true_J for job in jobs), causes=frozenset(causes))

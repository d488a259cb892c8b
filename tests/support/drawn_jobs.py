"""Whole jobs on the fake clock, drawn from a seed.

Each has ranks in step, a start-up and causes of idle time. It may have a launcher, failed attempts, epochs, a tail,
a gap, a GPU that its ranks share, and a card of any shape.
"""

import math
import random

from itwin_profile.recording.events import SCRIPT
from itwin_profile.recording.lines import START_UP, WAITING_FOR_RANKS, CodeLocation
from itwin_profile.sampler.protocol import Span
from itwin_profile.settings import Settings
from tests.support.fake_clock import AUGMENT, BACKWARD, FORWARD, HOST, LOADING, SAVING, START, Job, Run, draw_card
from tests.support.rules import JobTruth

IMPORTS = CodeLocation("host", START_UP, "train.py:1")
COLLECTIVE = CodeLocation("collective", WAITING_FOR_RANKS, "train.py:10")
_FINDINGS = {LOADING: "input_bound", AUGMENT: "host_bound", SAVING: "checkpoint_bound"}
_SPIN_OVER_IDLE_W = 1.2
_BETWEEN_ATTEMPTS_S = 20.0


def run_drawn_job(savedir, seed):
    """Returns the summary and the truth."""
    draw = random.Random(seed)
    card = draw.choice(["h100", "a100", "v100", "geforce", draw_card(seed)])
    world_size, attempts = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 1, 2])
    shares_gpu = world_size > 1 and draw.random() < 0.2
    shape = _Shape(draw, is_even=shares_gpu or world_size == 1)
    begins_s = energy_J = duration_s = 0.0

    if attempts == 1 and world_size > 1 and draw.random() < 0.3:
        launcher = Job(card).add(draw.uniform(3, 10))
        Run(savedir, launcher, seed, subject=SCRIPT, pid=_dead_pid(0, world_size), holds_memory=False, checks=False)
        begins_s = duration_s = launcher.end - START
        energy_J = launcher.true_J

    last_outcome = draw.choice(["returned", "returned", "returned", "raised", "killed"])
    for attempt in range(attempts):
        jobs = shape.attempt(card, world_size)
        outcome = last_outcome if attempt == attempts - 1 else draw.choice(["raised", "killed"])
        options = {"world_size": world_size, "begins_s": begins_s, "has_events": draw.random() < 0.7}
        if draw.random() < 0.25:
            gap_start = draw.uniform(START + 1, jobs[0].end - 8)
            options["lost"] = (gap_start, gap_start + draw.uniform(1, 6))
        for rank, job in enumerate(jobs):
            gpu_number, pid = 0 if shares_gpu else rank, _dead_pid(attempt, rank)
            run = Run(
                savedir,
                job,
                seed + rank,
                rank=rank,
                gpu_number=gpu_number,
                pid=pid,
                outcome=outcome,
                checks=False,
                **options,
            )
        energy_J += sum(job.true_J for job in (jobs[:1] if shares_gpu else jobs))
        duration_s += jobs[0].end - START
        begins_s += jobs[0].end - START + _BETWEEN_ATTEMPTS_S

    truth = JobTruth(
        energy_J,
        has_succeeded=last_outcome == "returned",
        causes=frozenset(shape.causes),
        duration_s=duration_s,
        restarts=attempts - 1,
        reads_lower_counter=jobs[0].card.lost_per_read > 0,
    )
    return run.summary, truth


def _dead_pid(attempt, rank):
    return 2**22 + 10 * attempt + rank  # Linux gives out none so high.


class _Shape:
    """What each attempt of one job does, and the findings that this would make true."""

    def __init__(self, draw, is_even):
        self._draw, self._is_even = draw, is_even
        self._step_s = math.exp(draw.uniform(math.log(0.02), math.log(1.5)))
        self._stalls = {site: self._step_s * draw.uniform(0.05, 1.5) for site in _FINDINGS if draw.random() < 0.3}
        self._stalls_one_rank = not is_even and draw.random() < 0.5
        self._epoch_s = draw.choice([math.inf, draw.uniform(1, 8)])
        self.causes = {_FINDINGS[site] for site in self._stalls}
        if self._stalls:
            self.causes |= (
                {"straggler", "waiting", "unexplained_idle"} if self._stalls_one_rank else {"unexplained_idle"}
            )

    def attempt(self, card, world_size):
        draw, jobs = self._draw, [Job(card) for _ in range(world_size)]
        self._add(jobs, draw.uniform(0.5, 8), IMPORTS)
        if draw.random() < 0.4:
            self._add(jobs, draw.uniform(2, 20), HOST, on_one_rank=not self._is_even)
            self.causes.add("slow_startup")
        self._train(jobs, jobs[0].end + draw.uniform(15, 30))
        if draw.random() < 0.3:
            self._add(jobs, saving_s := draw.uniform(1, 20), SAVING, on_one_rank=not self._is_even)
            self.causes |= {"checkpoint_bound", "waiting"}
            if saving_s > Settings().stall_timeout:
                self.causes.add("stalled")
        return jobs

    def _train(self, jobs, until):
        epoch_start = jobs[0].end
        while jobs[0].end < until:
            jitter = self._draw.uniform(0.9, 1.1)
            for site, seconds in self._stalls.items():
                self._add(jobs, jitter * seconds, site, self._stalls_one_rank)
            for job in jobs:
                job.add(jitter * self._step_s / 3, 1, FORWARD).add(jitter * self._step_s * 2 / 3, 1, BACKWARD)
                job.steps.append((job.end - 1e-6, (32, 0, 0)))
            if jobs[0].end - epoch_start > self._epoch_s:
                for job in jobs:
                    job.spans.append(Span(("epoch",), len(job.spans), epoch_start, job.end, 0, 0, 0))
                epoch_start = jobs[0].end

    @staticmethod
    def _add(jobs, seconds, site, on_one_rank=False):
        """While one rank is busy on its host, the others spin in a collective."""
        for rank, job in enumerate(jobs):
            if rank and on_one_rank:
                job.add(seconds, 1, COLLECTIVE, _SPIN_OVER_IDLE_W * job.card.idle_watts)
            else:
                job.add(seconds, 0, site)

"""Fills an MLflow store with a team's jobs, as each release has logged them, and knows their true totals."""

import json
import random
import sqlite3
import uuid
from collections import Counter, defaultdict

USERS = ("ana", "bo", "=cmd|' /C calc'!A0", "<img src=x onerror=window.hacked=1>")
FIRST_MS = 1_790_000_000_000


class Team:
    """It writes the tables directly, since MLflow's API would take minutes."""

    def __init__(self, store, jobs, seed=0):
        self.totals, self.by_user, self.savable_by_line = Counter(), defaultdict(Counter), Counter()
        self._draw = random.Random(seed)
        with sqlite3.connect(store) as self._database:
            for number in (1, 2):
                row = (number, f"experiment {number}", f"file:///nowhere/{number}", "active")
                self._insert("experiments", "experiment_id name artifact_location lifecycle_stage", [row])
            for number in range(jobs):
                self._add_job(number)
        self._database.close()

    def _add_job(self, number):
        draw = self._draw
        user, hours = draw.choice(USERS), draw.uniform(0.1, 50)
        shape = draw.choice(["plain", "plain", "sweep", "restarted", "failed", "own run", "twice", "old", "lost"])
        line = f"train.py:{draw.choice([7, 7, 7, 20, 31])}"
        metrics = {"job_gpu_energy_J": 1.4e6 * hours}
        tags = {"mlflow.user": user, "mlflow.source.name": "/work/vision/train.py", "job_gpu_energy_method": "counter"}
        if shape != "old":
            lost = hours / 4 if shape in ("failed", "restarted") else 0.0
            metrics.update(job_gpu_hours=hours, job_idle_gpu_hours=hours / 3, job_savable_gpu_hours=hours / 5)
            metrics.update(job_lost_gpu_hours=lost, job_mean_gpu_utilization_percent=67, job_gpu_cost=2 * hours)
            metrics.update({f"job_other_{index}": index for index in range(10)})
            tags["itwin_profile.waste"] = json.dumps([["input_bound", line, hours / 5]])
            tags.update({"mlflow.note.content": "A finding. " * 80, **{f"other {index}": "x" for index in range(12)}})
        if shape == "lost":  # It was killed whole, and has no totals.
            metrics, tags = {}, {"mlflow.user": user}
        own_id = f"slurm-77_{number}.0" if number % 10 == 0 else f"job-{number}"
        ours = {"itwin_profile.job_id": own_id} if shape != "own run" else {}
        status = {"failed": "FAILED", "lost": "RUNNING"}.get(shape, "FINISHED")
        job_run = self._add_run(number, status, {**tags, **ours}, metrics)
        self._add_run(number, status, {"mlflow.parentRunId": job_run, "itwin_profile.rank": "0"}, {"gpu_energy_J": 1})
        if shape == "twice":
            self._add_run(number, status, tags, metrics)
        for _ in range(3 if shape == "sweep" else 0):
            self._add_run(number, status, {"mlflow.user": user}, {"job_gpu_energy_J": 1e5, "job_gpu_hours": 0.1})
        for sums in (self.totals, self.by_user[user]):
            sums.update({"jobs": 1, **{key.removeprefix("job_"): value for key, value in metrics.items()}})
        self.savable_by_line[line] += metrics.get("job_savable_gpu_hours", 0)

    def _add_run(self, number, status, tags, metrics):
        run_id, start_ms = uuid.UUID(int=self._draw.getrandbits(128)).hex, FIRST_MS + 1_200_000 * number
        row = (
            run_id,
            "run",
            "",
            "LOCAL",
            status,
            start_ms,
            start_ms + 60_000,
            "active",
            "file:///nowhere",
            1 + number % 2,
        )
        columns = (
            "run_uuid name user_id source_type status start_time end_time lifecycle_stage artifact_uri experiment_id"
        )
        self._insert("runs", columns, [row])
        self._insert("tags", "key value run_uuid", [(*pair, run_id) for pair in tags.items()])
        points = [(*pair, start_ms + 60_000, 60, False, run_id) for pair in metrics.items()]
        self._insert("latest_metrics", "key value timestamp step is_nan run_uuid", points)
        return run_id

    def _insert(self, table, columns, rows):
        names = columns.split()
        statement = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        self._database.executemany(statement, rows)

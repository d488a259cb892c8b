"""From the facts of a launch's processes to its ranks, attempts, outcome and runs."""

from dataclasses import replace

import pytest

from itwin_profile.common.ranks import Rank
from itwin_profile.identity.facts import Facts
from itwin_profile.identity.job import Job
from itwin_profile.identity.runs import destination, is_destination_settled, run_spans, sole_run_id
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import CALL, COMMAND, SCRIPT, TRAINING_THREAD

DEFAULT = MLflowTarget("http://default", source="").as_default()


def process(pid, start, end, rank=0, size=1, subject=SCRIPT, outcome="returned", trains=False, gpu=None, **facts):
    """It holds `gpu`, and else only measures that of its rank."""
    held = frozenset() if gpu is None else frozenset([f"GPU-{gpu}"])
    facts = {"gpus": held or frozenset([f"GPU-{rank}"]), "tracker_event": DEFAULT.to_json(), **facts}
    training_since = start + 1 if trains else None
    place = Rank(rank, rank, size)
    return Facts(
        start,
        end,
        place,
        ("node", pid),
        subject,
        outcome=outcome,
        training_since=training_since,
        held_gpus=held,
        **facts,
    )


def command(end, outcome="returned", **facts):
    facts = {"gpus": frozenset(f"GPU-{number}" for number in range(4)), **facts}
    return process(1, 0, end, subject=COMMAND, outcome=outcome, is_outside=True, **facts)


def ranks(first_pid, start, end, size=2, outcomes=("returned",) * 4, **facts):
    return [
        process(first_pid + rank, start, end, rank, size, outcome=outcomes[rank], trains=True, **facts)
        for rank in range(size)
    ]


def runs(*spans, thread=TRAINING_THREAD):
    """Each span is (run id, start, end)."""
    edges = [(at, is_open, run_id) for run_id, *ends in spans for at, is_open in zip(ends, (True, False), strict=False)]
    common = {"tracking_uri": "http://theirs", "experiment_id": "7", "thread": thread}
    return tuple(
        {"run_id": run_id, "is_open": is_open, "elapsed_s": at, **common} for at, is_open, run_id in sorted(edges)
    )


def job_of(*processes):
    return Job(dict(enumerate(processes)))


def numbers(*processes):
    job = job_of(*processes)
    return [job.numbers.get(facts) for facts in processes]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ([command(60), process(2, 1, 9), *ranks(3, 10, 55)], [None, None, 0, 1]),
        ([process(1, 0, 60, subject=COMMAND, gpu=0), *ranks(3, 10, 55)], [None, 0, 1]),
        (
[process(1, 0, 10, subject=COMMAND), process(1, 10, 60, 0, 2, COMMAND, trains=True), ranks(1, 8, 60)[1]],
 [0, 0, 1],
),
        ([process(2, 0, 9), process(2, 9, 60, 1, 2, trains=True), ranks(5, 0, 60)[0]], [None, 1, 0]),
        ([process(1, 0, 60, 1, 2, COMMAND), *ranks(3, 10, 55, size=4)], [None, 0, 1, 2, 3]),
        ([command(60), process(2, 1, 58)], [None, 0]),
        ([command(60), process(2, 1, 3)], [0, None]),
        ([command(60, gpu=2, gpus=frozenset(["GPU-2"])), process(2, 1, 58, gpu=0)], [1, 0]),
        ([command(60, gpu=0, gpus=frozenset(["GPU-0"])), process(2, 30, 58, gpu=0)], [None, 0]),
        ([process(2, 0, 20, trains=True), process(3, 21, 40, trains=True)], [0, 0]),
        ([process(2, 0, 20, trains=True), process(3, 1, 40, trains=True), process(4, 21, 40, trains=True)], [0, 1, 0]),
        ([*ranks(2, 0, 30), *ranks(4, 1, 30)], [0, 1, 2, 3]),
        ([process(2, 0, 20, subject=CALL), process(3, 1, 40, subject=CALL)], [0, 0]),
        ([process(2, 0, 60, trains=True), *ranks(3, 10, 55)], [0, 1, 2]),
        ([process(1, 0, 20, trains=True), process(1, 20, 60, 0, 2, trains=True), ranks(1, 8, 60)[1]], [0, 0, 1]),
    ],
    ids=[
        "a shell, a helper and torchrun", "spawn from a script on a GPU", "Lightning", "a rank that is told late",
        "a pod that spawns", "a plain script", "a binary and a short script", "a binary beside a rank",
        "a binary before a rank", "scripts in turn", "scripts side by side", "groups side by side", "measured calls",
        "a group beside a script", "a script that trains, and then starts its ranks",
    ],
)  # fmt: skip
def test_who_is_a_rank(processes, expected):
    assert numbers(*processes) == expected
    assert numbers(*reversed(processes)) == expected[::-1]


def test_a_gpu_counts_if_a_rank_has_it_or_anything_holds_it():
    assert job_of(command(60), process(2, 1, 9, gpu=3), *ranks(3, 8, 55)).gpus == {"GPU-0", "GPU-1", "GPU-3"}


@pytest.mark.parametrize(
    ("processes", "outcome", "restarts", "missing"),
    [
        ([*ranks(2, 0, 20, outcomes=["returned", "raised"]), *ranks(4, 22, 50)], "returned", 1, []),
        ([*ranks(2, 0, 20, 4, ["killed"] * 4), *ranks(6, 22, 50)], "returned", 1, []),
        ([*ranks(2, 0, 20, 2, ["killed"] * 4), *ranks(6, 22, 50, 4)[::-1]], "returned", 1, []),
        ([*ranks(2, 0, 20), *ranks(4, 22, 50, outcomes=["killed", "raised"])], "raised", 0, []),
        ([*ranks(2, 0, 20), ranks(4, 22, 50)[0]], "returned", 0, [1]),
        ([ranks(2, 0, 3, outcomes=["raised"] * 2)[0], ranks(2, 5, 9, outcomes=["killed"] * 2)[1]], "raised", 0, []),
        ([command(60, "raised"), *ranks(2, 1, 20)], "raised", 0, []),
        ([command(60, "killed"), *ranks(2, 1, 59, outcomes=["killed", "raised"])], "killed", 0, []),
        ([command(60), process(2, 1, 59, outcome="killed", trains=True)], "returned", 0, []),
        ([command(60), process(2, 1, 9, outcome="raised"), *ranks(3, 10, 55)], "returned", 0, []),
        ([command(60), process(2, 1, 70, outcome=None), *ranks(3, 10, 55)], "returned", 0, []),
        ([command(60), *ranks(2, 1, 30, 1), *ranks(3, 31, 59, 1, ["raised"])], "returned", 0, []),
        ([command(2), process(2, 1, 60, outcome="raised", trains=True)], "raised", 0, []),
        ([command(60, None), *ranks(3, 10, 55)], None, 0, []),
        ([command(20, "killed"), *ranks(3, 1, 19, outcomes=["killed"] * 2), *ranks(5, 100, 150)], "returned", 1, []),
    ],
    ids=[
        "one rank fails, then all succeed", "it shrinks", "it grows", "the second script fails", "a rank is lost",
        "a slow rank of a failed attempt", "the command fails later", "the command is killed", "a pool's worker",
        "a helper fails", "a helper lives on", "the last trial fails", "a script in the background fails",
        "the command goes on", "a requeue",
    ],
)  # fmt: skip
def test_the_outcome_is_that_of_the_command_and_the_last_attempt(processes, outcome, restarts, missing):
    job = job_of(*processes)
    assert (job.outcome, job.restarts, job.missing_ranks) == (outcome, restarts, missing)


def place(*processes):
    """Where the last one's samples go."""
    target = destination(job_of(*processes), processes[-1])
    return target.tracking_uri, target.run_id, target.parent_run_id, target.needs_new_run


def test_a_script_with_no_run_gets_one_of_ours():
    assert place(process(2, 0, 60, trains=True)) == ("http://default", None, None, False)


def test_a_given_run_gets_the_call_whatever_the_script_opens():
    given = MLflowTarget("http://given", run_id="mine").to_json()
    assert place(process(2, 0, 60, subject=CALL, tracker_event=given, run_events=runs(("a", 5, 9))))[1] == "mine"


@pytest.mark.parametrize(
    ("spans", "first_step_at", "expected"),
    [
        ([("a", 5, 59)], 6, ("a", None, False)),
        ([("a", 5, 59), ("inner", 6, 9)], 6, ("a", None, False)),
        ([("a", 20, 59)], 6, (None, "a", False)),
        ([("a", 1, 2)], 6, (None, "a", False)),
        ([("a", 1, 20), ("b", 21, 59)], 6, (None, None, True)),
    ],
    ids=["around the training", "with runs inside", "opened late", "closed early", "two in turn"],
)
def test_no_run_of_the_scripts_gets_a_point_from_outside_its_span(spans, first_step_at, expected):
    script = process(2, 0, 60, trains=True, first_step_at=first_step_at, run_events=runs(*spans))
    assert place(script) == ("http://theirs", *expected)
    target = destination(job_of(script), script)
    assert target.has_own_span == (target.run_id is not None)


def test_other_ranks_follow_rank_0_and_their_own_runs_do_not_count():
    first, second = ranks(2, 0, 60)
    first, second = replace(first, run_events=runs(("a", 5, 59))), replace(second, run_events=runs(("own", 5, 59)))
    assert place(first, second) == ("http://theirs", None, "a", False)


def test_a_launchers_run_holds_those_of_its_children():
    launcher = process(1, 0, 60, subject=COMMAND, run_events=runs(("study", 1, 59)))
    trials = [
        process(2 + number, 5 + 20 * number, 20 + 20 * number, trains=True, run_events=runs((number, 1, 9)))
        for number in range(2)
    ]
    assert sole_run_id(job_of(launcher, *trials)) == "study"
    assert sole_run_id(job_of(*trials)) is None


def test_runs_that_threads_have_open_together_are_concurrent():
    events = sorted([*runs(("a", 1, 9), thread=5), *runs(("b", 2, 8), thread=6)], key=lambda event: event["elapsed_s"])
    spans = run_spans(process(2, 0, 10, run_events=tuple(events)))
    assert [(span.is_concurrent, span.is_nested) for span in spans] == [(True, False)] * 2


@pytest.mark.parametrize(
    ("age_s", "facts", "is_settled"),
    [(10, {}, False), (10, {"first_step_at": 9}, True), (10, {"run_events": runs(("a", 9))}, True), (31, {}, True)],
)
def test_live_charts_wait_only_for_a_step_a_run_or_half_a_minute(age_s, facts, is_settled):
    first, second = ranks(2, 0, age_s, outcomes=[None, "returned"])
    job = job_of(first := replace(first, **facts), second)
    assert [is_destination_settled(job, rank) for rank in (first, second)] == [is_settled] * 2

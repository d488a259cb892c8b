"""Phases, idle causes and findings, with ordinary torch code that drives a simulated board."""

import re

import pytest

from tests.support.waiting import wait_until

HEADER = """
    import io, os, time, simgpu
    from itwin_profile import GPUMonitor, phase, step
    from scripted import tell, wait_for_file
    board = simgpu.boards()[int(os.environ.get("RANK", 0))]
    monitor = GPUMonitor(warmup_time=0, start_timeout=60)
"""
PLANTED = f"""{HEADER}
    import torch
    idle_s = dict.fromkeys(["data loading", "checkpointing", "augment"], 0.0)

    def stall(cause, seconds):
        start, busy_until = time.monotonic(), board._last.start
        time.sleep(seconds)
        idle_s[cause] += max(time.monotonic() - max(start, busy_until), 0)

    class SlowData(torch.utils.data.Dataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            stall("data loading", LOAD_S)
            return torch.zeros(1)

    class SlowState:
        def __reduce__(self):
            stall("checkpointing", SAVE_S)
            return dict, ()

    def augment():
        start, busy_until = time.monotonic(), board._last.start
        time.sleep(AUGMENT_S)  # AUGMENT
        idle_s["augment"] += max(time.monotonic() - max(start, busy_until), 0)

    with monitor:
        for batch in torch.utils.data.DataLoader(SlowData()):  # LOAD
            augment()
            WORK
            torch.save(SlowState(), io.BytesIO())  # SAVE
            step()
    tell(**idle_s)
"""


def planted(lab, **values):
    lab.gpus()
    source = PLANTED
    for name, value in values.items():
        source = source.replace(name, str(value))
    return lab.run(source).told, lab.summary()


def line_of(lab, mark):
    lines = (lab.folder / "train.py").read_text().splitlines()
    return f"train.py:{next(number for number, line in enumerate(lines, 1) if line.endswith(mark))}"


def kinds(lab):
    return [finding.kind for finding in lab.summary().findings]


@pytest.mark.parametrize(
    "values",
    [
        {"STEPS": 5, "LOAD_S": 1.3, "SAVE_S": 0.8, "AUGMENT_S": 0.45, "WORK": "board.work(0.6)"},
        {"STEPS": 5, "LOAD_S": 1.3, "SAVE_S": 1.4, "AUGMENT_S": 0.45, "WORK": "board.launch(0.6)"},
        {"STEPS": 100, "LOAD_S": 0.07, "SAVE_S": 0.048, "AUGMENT_S": 0.03, "WORK": "board.work(0.065)"},
        {"STEPS": 100, "LOAD_S": 0.07, "SAVE_S": 0.113, "AUGMENT_S": 0.03, "WORK": "board.launch(0.065)"},
    ],
    ids=["long, blocking", "long, queued", "short, blocking", "short, queued"],
)
def test_planted_causes_come_in_order_at_their_lines(lab, values):
    true_s, summary = planted(lab, **values)
    marks = {"data loading": "# LOAD", "checkpointing": "# SAVE", "augment": "# AUGMENT"}
    assert [(cause.cause, cause.location) for cause in summary.idle[:3]] == [
        (name, line_of(lab, mark)) for name, mark in marks.items()
    ]
    assert {cause.cause: cause.seconds for cause in summary.idle[:3]} == pytest.approx(true_s, rel=0.2)
    assert summary.idle[0].estimated == (values["STEPS"] == 100)
    assert summary.verdict.startswith("GPU idle")
    assert kinds(lab) == ["input_bound", "checkpoint_bound"]


def test_a_hidden_stall_is_not_blamed_for_an_exposed_one_in_the_same_step(lab):
    work = "board.launch(0.07); next(iter(torch.utils.data.DataLoader(SlowData()))); board.synchronize()"
    source = PLANTED.replace("torch.utils.data.DataLoader(SlowData()):", "range(STEPS):").replace("WORK", work)
    lab.gpus()
    told = lab.run(
        source.replace("STEPS", "150").replace("LOAD_S", "0.04").replace("SAVE_S", "0").replace("AUGMENT_S", "0.037")
    ).told
    assert (lab.summary().idle[0].cause, lab.summary().idle[0].seconds) == (
        "augment",
        pytest.approx(told["augment"], rel=0.25),
    )
    assert "input_bound" not in kinds(lab)


def test_slow_loading_hidden_behind_queued_work_is_healthy(lab):
    _, summary = planted(
        lab, STEPS=30, LOAD_S=0.1, SAVE_S=0, AUGMENT_S=0, WORK="board.synchronize(); board.launch(0.2)"
    )
    assert summary.time_spent[0].seconds > 2
    assert summary.findings == []
    assert summary.verdict.startswith("GPU busy")


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(20): board.work(0.25); step()",
        "for n in range(20): board.memory_used = min(n, 4) << 30; board.throttle = 0x1 | 0x2; board.work(0.25)",
        "step(); step(); phase('validation')(board.work)(5)",
    ],
    ids=["steady", "allocator warming up", "long validation"],
)
def test_healthy_jobs_have_no_findings(lab, body):
    lab.gpus()
    lab.run(
        f"{HEADER}\n    with monitor:\n        {body}",
        ITWIN_PROFILE_STALL_TIMEOUT=2,
        ITWIN_PROFILE_PROBING_INTERVAL=0.25,
    )
    assert kinds(lab) == []


@pytest.mark.parametrize(
    ("gpus", "body", "kind", "evidence"),
    [
        (
            1,
            "board.work(2); board.throttle = 0x4; board.work(3)",
            "throttled",
            "its power limit .* to 1200 MHz from 1980",
        ),
        (1, "board.throttle = 0x40; board.work(3)", "throttled", "heat"),
        (1, "for n in range(20): board.memory_used = n << 28; board.work(0.25)", "memory_growth", "full in"),
        (2, "board.work(3.5)", "unused_gpu", "GPU-a1"),
        (1, "time.sleep(3.5)", "unused_gpu", "did no work"),
    ],
)
def test_each_trouble_has_its_finding(lab, gpus, body, kind, evidence):
    lab.gpus(gpus)
    lab.run(f"{HEADER}\n    with monitor:\n        {body}", ITWIN_PROFILE_PROBING_INTERVAL=0.25)
    (finding,) = lab.summary().findings
    assert finding.kind == kind
    assert re.search(evidence, finding.message)


def test_a_stall_is_announced_while_it_lasts_with_its_stack(lab):
    lab.gpus()
    trainer = lab.start(
        f"""{HEADER}
    def hang():
        board.load(130, 100)
        while not os.path.exists("stop"): time.sleep(0.5)

    with monitor:
        for _ in range(5):
            board.work(0.2)
            step()
        hang()
    """,
        ITWIN_PROFILE_STALL_TIMEOUT=2,
    )
    wait_until(lambda: "stalled?" in trainer.stderr, "the warning")
    assert "in hang" in trainer.stderr
    lab.write("stop", "")
    trainer.finish()
    (finding,) = lab.summary().findings
    assert (finding.kind, any(line.endswith("in hang") for line in finding.stack)) == ("stalled", True)


def test_a_straggler_is_named_with_its_reason_although_the_waiting_gpu_reads_busy(lab):
    lab.gpus(2)
    lab.run_ranks(
        f"""{HEADER}
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")

    def tokenize():
        time.sleep(0.3 * dist.get_rank())

    with monitor:
        for _ in range(12):
            tokenize()
            board.work(0.2)
            board.load(130, 100)
            dist.all_reduce(torch.ones(1))
            board.load()
    dist.destroy_process_group()
    """,
        2,
    )
    summary = lab.summary()
    (finding,) = summary.findings
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert "more in tokenize (train.py:" in finding.message
    assert summary.ranks[0].gpu_utilization_percent > 90
    assert summary.ranks[0].collective_s == pytest.approx(12 * 0.3, rel=0.25)


def test_logging_and_compilation_are_known_and_stack_sampling_can_be_switched_off(lab):
    lab.gpus()
    lab.run(f"""{HEADER}
    import logging, torch
    logging.basicConfig(stream=type("Stream", (), dict(write=lambda self, text: None, flush=lambda self: None))())
    with monitor:
        end = time.monotonic() + 1.5
        while time.monotonic() < end: logging.warning("%s", list(range(1000)))
        torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: time.sleep(1.5) or graph)(torch.ones(2))
    with GPUMonitor(idle_causes=False, savedir="off"):
        time.sleep(1)
    """)
    assert {"logging", "compilation"} <= {cause.cause for cause in lab.summary().idle}
    assert lab.summary("off").idle == lab.summary("off").time_spent == []


def test_phases_get_their_energy_and_add_up(lab):
    lab.gpus()
    true_J = lab.run(
        f"""{HEADER}
    true_J = dict(heavy=0, light=0, rest=0)

    def timed(name, watts):
        with phase(name):
            start = time.monotonic()
            board.work(1.03, watts)
            true_J[name] += board.joules_at(time.monotonic()) - board.joules_at(start)

    with monitor:
        for _ in range(5):
            with phase("epoch"):
                timed("heavy", 600), timed("rest", 70), timed("light", 250)
                with phase("blink"):
                    step(samples=10, tokens=100)
    tell(**true_J)
    """,
        ITWIN_PROFILE_CARBON_INTENSITY=400,
        ITWIN_PROFILE_ELECTRICITY_PRICE=0.3,
        ITWIN_PROFILE_PUE=1.5,
    ).told
    summary = lab.summary()
    phases = {each.name: each for each in summary.phases}
    assert {name: phases[name].gpu_energy_J for name in true_J} == pytest.approx(true_J, rel=0.03)
    assert sum(phases[name].gpu_energy_J for name in true_J) == pytest.approx(phases["epoch"].gpu_energy_J, rel=0.01)
    assert (phases["blink"].count, phases["blink"].gpu_energy_J, phases["blink"].path) == (5, None, "epoch/blink")
    assert "too short" in phases["blink"].reason
    assert [epoch.energy_per_sample_J for epoch in summary.epochs] == pytest.approx(
        [sum(true_J.values()) / 50] * 5, rel=0.05
    )
    assert summary.energy_per_token_J == pytest.approx(summary.gpu_energy_J / 500)
    total_J = summary.gpu_energy_J + (summary.cpu_energy_J or 0)
    assert (summary.footprint.carbon_g, summary.footprint.cost) == pytest.approx(
        (total_J / 3.6e6 * 600, total_J / 3.6e6 * 0.45)
    )


def test_millions_of_steps_on_several_threads_are_counted_and_take_no_room(lab):
    lab.gpus()
    lab.run(f"""{HEADER}
    import threading

    def work():
        for _ in range(500_000):
            with phase("step"):
                step(samples=2)

    with monitor:
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """)
    summary = lab.summary()
    assert (summary.steps, summary.samples, summary.phases[0].count) == (2_000_000, 4_000_000, 2_000_000)
    assert sum(path.stat().st_size for path in lab.savedir.rglob("*")) < 100_000

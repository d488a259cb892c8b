"""Loops of many shapes, none of which marks a step. Each tells what was counted, beside what is right."""

import pickle

import torch
from scripted import tell
from torch.utils.data import DataLoader

from itwin_profile import GPUMonitor, step

DATA = torch.ones(42, 4)  # Ten batches of 4, and one of 2.


class Derived(torch.optim.SGD):
    def step(self):
        return super().step()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def fit(model, optimizers, loader, every=1):
    for number, batch in enumerate(loader, 1):
        model(batch).sum().backward()
        for optimizer in optimizers * (number % every == 0):
            optimizer.step()


def plain(model, optimizer):
    fit(model, [optimizer], DataLoader(DATA, 4))
    return 11, 42


def accumulates(model, optimizer):
    fit(model, [optimizer], DataLoader(DATA[:40], 4), every=2)
    return 5, 40


def two_optimizers(model, optimizer):
    fit(model, [optimizer, torch.optim.Adam(model.parameters())], DataLoader(DATA, 4))
    return 11, 42


def one_optimizer_after_another(model, optimizer):
    for _ in range(2):
        fit(model, [torch.optim.Adam(model.parameters())], DataLoader(DATA, 4))
    return 22, 84


def subclass(model, optimizer):
    fit(model, [Derived(model.parameters(), 0.1)], DataLoader(DATA, 4))
    return 11, 42


def skips_under_a_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for number, batch in enumerate(DataLoader(DATA, 4)):
        optimizer.zero_grad()
        scaler.scale(model(batch).sum() * (torch.inf if number == 5 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return 10, 42


def validates(model, optimizer):
    loader, validation = DataLoader(DATA, 4), DataLoader(DATA, 8)
    next(iter(loader))
    for _ in range(2):
        for number, batch in enumerate(loader):
            if number == 5:
                sum(model(each).sum() for each in validation)
            model(batch).sum().backward()
            optimizer.step()
        sum(model(each).sum() for each in validation)
        with torch.no_grad():
            sum(model(each).sum() for each in loader)
    return 22, 84


def collates_time_first(model, optimizer):
    fit(model, [optimizer], DataLoader(DATA, 4, collate_fn=lambda rows: torch.stack(rows).expand(7, -1, -1)))
    return 11, 42


def two_loaders(model, optimizer):
    fit(model, [optimizer], map(torch.cat, zip(DataLoader(DATA, 4), DataLoader(DATA, 4), strict=True)))
    return 11, 0


def only_validation_has_a_loader(model, optimizer):
    for _ in range(2):
        sum(model(each).sum() for each in DataLoader(DATA, 8))
        fit(model, [optimizer], DATA.split(4))
    return 22, 0


def counts_its_own(model, optimizer):
    for batch in DataLoader(DATA, 4):
        fit(model, [optimizer], [batch])
        step(samples=1)
    return 11, 11


def compiles_the_model(model, optimizer):
    fit(torch.compile(model, backend="eager", fullgraph=True), [optimizer], DataLoader(DATA[:40], 4))
    return 10, 40


def compiles_the_optimizer(model, optimizer):
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    fit(model, [optimizer], DataLoader(DATA[:40], 4))
    del optimizer.step
    return 10, 40


def steps_each_group(model, optimizer):
    """As DeepSpeed's ZeRO does."""
    groups = [{**optimizer.param_groups[0], "params": [weight]} for weight in model.parameters()]
    for batch in DATA.split(4):
        model(batch).sum().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    return 11, 0


def updates_thrice_a_batch(model, optimizer):
    for batch in DataLoader(DATA, 4):
        fit(model, [optimizer], [batch] * 3)
    return 11, 42


def overfits_one_batch(model, optimizer):
    batches = iter(DataLoader(DATA, 4))
    fit(model, [optimizer], [next(batches)] * 30)
    return 30, 0


def only_infers(model, optimizer):
    with torch.inference_mode():
        sum(model(each).sum() for each in DataLoader(DATA, 4))
    return 11, 42


def has_batches_of_its_own_sizes(model, optimizer):
    time_first = lambda rows: torch.stack(rows).expand(7, -1, -1)  # noqa: E731
    fit(
        model,
        [optimizer],
        DataLoader(DATA, batch_sampler=[[0], [1, 2, 3], [4, 5]], collate_fn=time_first, num_workers=1),
    )
    return 3, 6


def streams_with_a_short_last_batch(model, optimizer):
    fit(model, [optimizer], DataLoader(Stream(DATA), 4, collate_fn=torch.stack))
    return 11, 42


def streams_ready_batches(model, optimizer):
    fit(model, [optimizer], DataLoader(Stream(DATA.split(4)), batch_size=None))
    return 11, 42


def run(loop, is_measured):
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = GPUMonitor().start() if is_measured else None
    right = loop(model, optimizer)
    counters = torch._dynamo.utils.counters
    result = [
        pickle.dumps([each.tolist() for each in model.parameters()]),
        sorted(vars(model)),
        sorted(vars(optimizer)),
    ]
    result += [sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]]
    if monitor:
        monitor.stop()
        tell(**{loop.__name__: [[monitor.summary.steps, monitor.summary.samples], right]})
    return result


LOOPS = [
    *(plain, accumulates, two_optimizers, one_optimizer_after_another, subclass, skips_under_a_scaler, validates),
    *(collates_time_first, two_loaders, only_validation_has_a_loader, counts_its_own),
    *(compiles_the_model, compiles_the_optimizer),
    *(steps_each_group, updates_thrice_a_batch, overfits_one_batch, only_infers, has_batches_of_its_own_sizes),
    *(streams_with_a_short_last_batch, streams_ready_batches),
]
bare = [run(loop, is_measured=False) for loop in LOOPS]
for loop, result in zip(LOOPS, bare, strict=True):
    assert (measured := run(loop, is_measured=True)) == result, (loop.__name__, measured[1:], result[1:])

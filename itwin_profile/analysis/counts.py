"""What a job's steps, samples and tokens are, and how to get those that are unknown."""

from itwin_profile.analysis.ranks import RankData
from itwin_profile.common.arithmetic import percent_of
from itwin_profile.recording.steps import Basis

_BASES = {
    Basis.BATCH: "a batch of a DataLoader, since no optimiser ran",
    Basis.GENERATION: "a call of generate",
    Basis.UPDATE: "an update of the weights",
    Basis.MARK: "a call of step(), by the script or its trainer",
}


def step_basis(ranks: list[RankData]) -> str | None:
    bases = [call.basis for rank in ranks for call in rank.calls if call.basis is not None]
    return _BASES[max(bases)] if bases else None


def padding_percent(ranks: list[RankData]) -> float | None:
    records = [stages.record for rank in ranks for stages in rank.stages if stages.call.has_jobs_steps]
    padding = sum(record.padding for record in records)
    return percent_of(padding, padding + sum(record.masked_tokens for record in records))


def tokens_include_padding(ranks: list[RankData]) -> bool:
    return any(stages.record.unmasked_tokens for rank in ranks for stages in rank.stages if stages.call.has_jobs_steps)


def count_notes(ranks: list[RankData]) -> tuple[str, ...]:
    steps, samples, tokens = (
        sum(getattr(rank.progress, name) for rank in ranks) for name in ("steps", "samples", "tokens")
    )
    if not steps:
        return ("no step was seen: call itwin_profile.step(samples=..., tokens=...) in each turn of the loop",)
    notes = []
    if not samples:
        notes.append(
            "the samples are unknown, since no one DataLoader tells them: call itwin_profile.step(samples=...)"
        )
    if not tokens:
        notes.append("tokens are counted only from input_ids: for other text, call itwin_profile.step(tokens=...)")
    elif tokens_include_padding(ranks):
        notes.append("the tokens include any padding: give the batches an attention_mask to leave it out")
    return tuple(notes)

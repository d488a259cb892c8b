"""Hugging Face's `co2_eq_emissions` block, and a paragraph of method for a paper."""

import yaml

from itwin_profile import __version__
from itwin_profile.analysis.emissions import Emissions
from itwin_profile.common.arithmetic import grouped, ratio
from itwin_profile.common.text import encodable
from itwin_profile.common.units import JOULES_PER_KWH, format_number
from itwin_profile.views.markdown import as_markdown


def card_text(own: Emissions, training_type: str | None) -> str:
    is_simulated = any(summary.simulated for summary in own.summaries)
    block = {
        "emissions": float(f"{own.carbon_g:.4g}"),  # in grams
        "energy_consumed": float(f"{own.energy_kWh:.4g}"),
        "source": f"itwin-profile {__version__}, from {'SIMULATED readings' if is_simulated else 'GPU sensors'}",
        "training_type": training_type,
        "geographical_location": ", ".join(own.regions),
        "hardware_used": _hardware(own),
    }
    # On one line each, so that no name can end the block.
    known = {
        key: " ".join(encodable(value).split()) if isinstance(value, str) else value for key, value in block.items()
    }
    front = yaml.safe_dump(
        {"co2_eq_emissions": {key: value for key, value in known.items() if value not in (None, "")}},
        sort_keys=False,
        width=10_000,
    )
    return f"---\n{front}---\n\n## Energy and emissions\n\n{as_markdown(_method(own, is_simulated))}"


def _hardware(own: Emissions) -> str:
    """The most of each card that one job had."""
    counts: dict[str, int] = {}
    for summary in own.summaries:
        for name, gpus in grouped(summary.gpus, lambda gpu: gpu.name).items():
            counts[name] = max(counts.get(name, 0), len(gpus))
    return ", ".join(f"{count} x {name}" for name, count in counts.items())


def _method(own: Emissions, is_simulated: bool) -> str:
    summaries = own.summaries
    has_counters = all(gpu.energy_method == "counter" for each in summaries for gpu in each.gpus if gpu.energy_J)
    sensors = "energy counter" if has_counters else "energy counter or, where it had none, its power sensor"
    unfinished = sum(each.state != "complete" for each in summaries)
    carbon, nodes = format_number(own.carbon_g / 1000, "kg CO2e"), own.node_energy_J and _kWh(own.node_energy_J)
    intensity = format_number(ratio(own.carbon_g, own.energy_kWh), "g/kWh")
    sentences = [
        "These figures are from SIMULATED readings, and describe no real hardware." if is_simulated else "",
        f"Training took {format_number(own.gpu_hours, 'GPU-hours')} on {_hardware(own)}, in {len(summaries)} job(s)"
        + (f", of which {unfinished} did not run to the end." if unfinished else "."),
        f"The GPUs used {_kWh(own.gpu_energy_J)}, which itwin-profile {__version__} read from each GPU's {sensors}.",
        f"The readings cover {own.coverage:.0%} of the GPUs' time, nothing is added for the rest, and such sensors "
        "are good to about 5%.",
        f"The emissions are {carbon} for {format_number(own.energy_kWh, 'kWh')}, which is {intensity}.",
        *dict.fromkeys(f"They count {each.footprint.counted}." for each in summaries if each.footprint),
        f"Apart from that, the nodes' own meters gave {nodes}, with the GPUs and any other job." if nodes else "",
        "Jobs that were not named, such as earlier trials, are left out.",
    ]
    return " ".join(filter(None, sentences))


def _kWh(joules: float) -> str:
    return format_number(joules / JOULES_PER_KWH, "kWh")

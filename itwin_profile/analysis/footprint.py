"""A job's carbon and electricity cost, and the prices that they come from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from itwin_profile.analysis.job_record import JobRecord
from itwin_profile.analysis.results import Footprint
from itwin_profile.common.arithmetic import times, total
from itwin_profile.common.carbon import SOURCE, find_region
from itwin_profile.common.units import JOULES_PER_KWH
from itwin_profile.settings import Settings


def with_prices(settings: Settings, prices: Mapping[str, Any]) -> Settings:
    """A region that is given now beats an intensity that was recorded."""
    if "carbon_region" in prices:
        settings = replace(settings, carbon_intensity=None)
    return replace(settings, **prices)


def repriced(record: JobRecord, prices: Mapping[str, Any]) -> JobRecord:
    """With the prices that are given now, in place of those that the job had."""
    if not prices:
        return record
    settings = with_prices(Settings(), prices)
    if settings.gpu_hour_price is not None:
        record = record._replace(gpu_cost=times(record.gpu_hours, settings.gpu_hour_price))
    own = footprint(record.gpu_energy_J, None, settings)
    return record._replace(carbon_g=own.carbon_g) if own and own.carbon_g is not None else record


def footprint(gpu_energy_J: float | None, cpu_energy_J: float | None, settings: Settings) -> Footprint | None:
    energy_J = total([gpu_energy_J, cpu_energy_J])
    region = find_region(settings.carbon_region or "") if settings.carbon_intensity is None else None
    g_per_kWh = region.g_per_kWh if region else settings.carbon_intensity
    if energy_J is None or (g_per_kWh is None and settings.electricity_price is None):
        return None

    parts = {"GPU boards": gpu_energy_J, "CPU packages": cpu_energy_J}
    counted = " and ".join(name for name, joules in parts.items() if joules is not None)
    counted += f", times a PUE of {settings.pue:g}; not the rest of the node, the network, storage or manufacture"
    if region:
        counted += (
            f". The intensity is the mean of {region.names[0]} in {region.year}, {g_per_kWh:g} g/kWh, from {SOURCE}"
        )
    kWh = energy_J / JOULES_PER_KWH * settings.pue
    return Footprint(kWh, times(g_per_kWh, kWh), times(settings.electricity_price, kWh), counted)

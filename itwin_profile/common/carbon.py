"""The carbon intensity of some countries' electricity, as a mean over a year.

The figures are Ember's, as Our World in Data publishes them (owid/energy-data, CC BY 4.0).
"""

from typing import NamedTuple

SOURCE = "Ember, through Our World in Data"


class Region(NamedTuple):
    """One country's figure."""

    names: tuple[str, ...]  # its name, and its ISO codes
    g_per_kWh: float
    year: int = 2025


REGIONS = (
    Region(("Australia", "AU", "AUS"), 525),
    Region(("Austria", "AT", "AUT"), 117),
    Region(("Belgium", "BE", "BEL"), 150),
    Region(("Brazil", "BR", "BRA"), 110),
    Region(("Canada", "CA", "CAN"), 191),
    Region(("China", "CN", "CHN"), 525),
    Region(("Czechia", "CZ", "CZE"), 401),
    Region(("Denmark", "DK", "DNK"), 114),
    Region(("Finland", "FI", "FIN"), 57),
    Region(("France", "FR", "FRA"), 41),
    Region(("Germany", "DE", "DEU"), 330),
    Region(("Iceland", "IS", "ISL"), 28, 2024),
    Region(("India", "IN", "IND"), 670),
    Region(("Ireland", "IE", "IRL"), 257),
    Region(("Israel", "IL", "ISR"), 493),
    Region(("Italy", "IT", "ITA"), 285),
    Region(("Japan", "JP", "JPN"), 477),
    Region(("Netherlands", "NL", "NLD"), 254),
    Region(("Norway", "NO", "NOR"), 28),
    Region(("Poland", "PL", "POL"), 589),
    Region(("Portugal", "PT", "PRT"), 128),
    Region(("Singapore", "SG", "SGP"), 497),
    Region(("South Korea", "KR", "KOR"), 417),
    Region(("Spain", "ES", "ESP"), 154),
    Region(("Sweden", "SE", "SWE"), 35),
    Region(("Switzerland", "CH", "CHE"), 39),
    Region(("Taiwan", "TW", "TWN"), 633),
    Region(("United Kingdom", "GB", "GBR", "UK"), 217),
    Region(("United States", "US", "USA"), 384),
)


def find_region(name: str) -> Region | None:
    return next((region for region in REGIONS if name.strip().lower() in map(str.lower, region.names)), None)

"""Released names, kept importable from where they were."""

from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank

__all__ = ["JobIdentity", "Rank", "discover_rank"]

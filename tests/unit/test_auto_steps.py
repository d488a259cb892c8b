"""Which weight tells one call of an optimiser from the next."""

from types import SimpleNamespace

from itwin_profile.monitor.auto_steps import _first_updated_weight


def test_the_one_group_in_place_is_found_behind_any_number_of_empty_ones():
    weight = SimpleNamespace(grad=1)
    optimizer = SimpleNamespace(param_groups=[*[{"params": []}] * 40, {"params": [weight]}])
    assert _first_updated_weight(optimizer) is weight

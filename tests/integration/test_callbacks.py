"""What the callbacks of all frameworks share, where it needs the real torch."""

from itwin_profile.common.ranks import JobIdentity
from itwin_profile.integrations import tracking_config
from itwin_profile.monitor.precision import precision_name


def test_fp32_is_tf32_where_products_or_convolutions_use_that():
    import torch

    linear, convolution = torch.nn.Linear(1, 1), torch.nn.Conv1d(1, 1, 1)
    assert [precision_name("32-true", model) for model in (linear, convolution, None)] == ["fp32", "tf32", None]
    with torch.backends.flags(fp32_precision="tf32"):
        assert precision_name("torch.float32", linear) == "tf32"


def test_what_rank_0_shares_is_read_once(monkeypatch):
    """A restarted rank must wait for the new attempt's, whatever its node has counted."""
    import torch.distributed as distributed

    store = distributed.HashStore()
    monkeypatch.setattr(tracking_config, "_store", lambda: store)
    monkeypatch.setattr(tracking_config, "_next_key", lambda: "first")
    monkeypatch.setattr(tracking_config, "MAX_WAIT_S", -1)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    config = tracking_config.TrackingConfig(job=JobIdentity("job"))
    config.share()
    assert [config.receive(None), config.receive(None)] == [config, None]

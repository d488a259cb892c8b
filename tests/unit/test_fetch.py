"""What `fetch` checks before it asks Prometheus anything."""

import pytest

from itwin_profile.cli.options import parse_time
from itwin_profile.errors import ConfigError
from itwin_profile.sampler.dcgm.importer import PrometheusImporter
from itwin_profile.settings import Settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prometheus_url": None}, "prometheus_url is not set"),
        ({"prometheus_url": "127.0.0.1:9090"}, "must be an address such as"),
        ({"prometheus_url": "http://me:hunter2@127.0.0.1"}, "must hold no credentials"),
        ({"prometheus_token_file": "hunter2"}, "prometheus_token_file cannot be read"),
        ({"prometheus_username": "me"}, "go together"),
        ({"prometheus_ca_file": __file__}, "no certificate in"),
        ({"pods": "a,,b"}, "pods must be one or more names"),
    ],
)
def test_wrong_settings_are_refused_without_repeating_a_secret(tmp_path, settings, message):
    usual = {"prometheus_url": "http://127.0.0.1:1", "savedir": tmp_path}
    with pytest.raises(ConfigError, match=message) as refusal:
        PrometheusImporter(Settings.resolve({**usual, **settings}), 0, print)
    assert "hunter2" not in str(refusal.value)


def test_times():
    assert [parse_time("--since", text, 1e9) for text in ("now", "90m", "1.5h")] == [1e9, 1e9 - 5400, 1e9 - 5400]
    assert parse_time("--since", "2001-09-09T01:46:40Z", 0) == parse_time("--since", "1000000000", 0) == 1e9
    with pytest.raises(ConfigError, match="--since must be how long ago"):
        parse_time("--since", "90", 1e9)

"""What the callbacks of all frameworks share."""

from dataclasses import dataclass

import numpy as np

from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.monitor.batches import count_batch, count_samples


def test_batches_are_counted_by_shape():
    @dataclass
    class Batch:
        name: str
        images: np.ndarray

    tokens = {"text": None, "input_ids": np.zeros((3, 7))}
    batches = [tokens, (np.zeros((5, 2)), np.zeros(5)), Batch("a", np.zeros(4)), ["a", "b"], np.float32(1), 7, []]
    assert [count_samples(batch) for batch in batches] == [3, 5, 4, 2, 0, 0, 0]
    assert [count_batch(batch, None).tokens for batch in batches] == [21, 0, 0, 0, 0, 0, 0]


def test_a_batch_that_cannot_be_read_counts_as_empty():
    class Nested:
        @property
        def shape(self):
            raise RuntimeError("a nested tensor has no shape")

    assert (count_samples([Nested()]), count_batch({"input_ids": Nested()}, None).tokens) == (0, 0)


def test_a_password_does_not_travel_between_ranks():
    target = MLflowTarget("http://ann:hunter22@127.0.0.1:1", parent_run_id="run")
    sent = target.to_json()
    assert "hunter22" not in str(sent)
    assert MLflowTarget.from_json(sent, target.tracking_uri) == target
    assert MLflowTarget.from_json(sent, "http://bob:other@127.0.0.1:2").tracking_uri == "http://127.0.0.1:1"

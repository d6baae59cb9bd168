"""What a fault's log line says of its origin, and how much time that may take."""

from types import SimpleNamespace

import pytest

from vllm_safe_sampler.contract.status import KVCacheOrigin
from vllm_safe_sampler.engine import diagnosis

CLEAN = KVCacheOrigin("clean", num_read=2, num_unread=0)


def spoiled(name, depth, position):
    return KVCacheOrigin(name, 1, 0, depth, f"layer {depth}", position)


@pytest.mark.parametrize(
    ("ranks", "ending"),
    [
        ([CLEAN, CLEAN], "is finite, so the fault came later"),
        ([CLEAN._replace(num_unread=1)], "which are not all"),
        ([KVCacheOrigin("", 0, 2)], "cannot be read"),
        ([spoiled("a", (0, 2), 0), spoiled("b", (0, 1), 5)], "(0, 1) at output position 1, on b"),
        ([spoiled("a", (0, 9), 3), spoiled("b", (1, 0), 0)], "(0, 9) at prompt position 3, on a"),
        ([spoiled("a", (0, 0), 1), CLEAN, spoiled("b", (0, 0), 1)], "position 1, on a and b"),
    ],
)
def test_the_earliest_layer_wins_and_unread_layers_are_not_vouched_for(ranks, ending):
    assert diagnosis.describe_origin(ranks, prompt_length=4).endswith(ending)


def test_endless_faults_get_one_percent_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0.0, spent=0.0)
    monkeypatch.setattr(diagnosis, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def slow_ranks(method, *args):
        clock.now += 0.3
        clock.spent += 0.3 * (method != "safe_sampler_wait")
        return [["a finding"]]

    examiner, notes = diagnosis.Diagnosis(slow_ranks), set()
    while clock.now < 10_000:
        clock.now += 1
        notes.update(examiner.notes(diagnosis.RequestKV([], 1, 1), lasts=True))
    assert clock.spent == pytest.approx(100, abs=2)
    assert notes == {"a finding", "not examined, to save time"}

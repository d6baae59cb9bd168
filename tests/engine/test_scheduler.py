import pytest

from tests.engine.scripted import BLOCK, TOKEN, tally
from vllm_safe_sampler.contract.reports import NO_REPAIRS
from vllm_safe_sampler.contract.verdict import Verdict

pytestmark = pytest.mark.slow

DAMAGED, DEAD = Verdict.DAMAGED, Verdict.DEAD
PREFIX = list(range(100, 100 + 2 * BLOCK))


def test_a_fault_is_withheld_recomputed_and_counted_as_healed(scripted):
    engine = scripted()
    engine.add("a", [*PREFIX, 1])
    engine.step()
    assert engine.step(a=DEAD) == {}
    output = engine.step()["a"]
    assert engine.scheduled.num_scheduled_tokens == {"a": len(PREFIX) + 2}
    assert (output.new_token_ids, tally(output).healed) == ([TOKEN], 1)


def test_a_failure_leaves_by_the_ordinary_path_and_frees_its_blocks(scripted):
    engine = scripted()
    engine.add("a", PREFIX), engine.add("neighbour", [1], max_tokens=2)
    engine.step(a=DEAD)
    outputs = engine.step(a=DEAD)
    failed = outputs["a"]
    assert (str(failed.finish_reason), getattr(failed, "error", None)) == ("error", None)
    assert (tally(failed).error, failed.new_token_ids) == ("invalid_logits", [])
    assert str(outputs["neighbour"].finish_reason) == "length"
    assert engine.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("extra_args", [None, {NO_REPAIRS: True}])
def test_damage_is_repaired_only_where_the_reply_can_say_so(scripted, extra_args):
    engine = scripted()
    engine.add("a", [1], extra_args=extra_args)
    engine.step(a=DAMAGED)
    output = engine.step(a=DAMAGED)["a"]
    expected = ([], 0, "invalid_logits") if extra_args else ([TOKEN], 1, None)
    assert (output.new_token_ids, tally(output).repaired_steps, tally(output).error) == expected


def test_a_neighbour_that_resumes_from_poisoned_blocks_pages_nobody(scripted):
    engine = scripted()
    neighbour = engine.add("neighbour", [*PREFIX, 1])
    engine.step()
    engine.preempt(neighbour)
    engine.step(neighbour=DEAD)
    assert engine.scheduled.num_scheduled_tokens == {"neighbour": 2}  # The rest was cached.
    engine.step()
    engine.step(neighbour=DEAD)  # Now on KV of its own.
    counts = tally(engine.step()["neighbour"])
    assert (counts.inherited, counts.healed) == (1, 1)


@pytest.mark.parametrize(
    ("options", "outcome"),
    [({}, "healed"), ({"findings": ["a NaN"]}, "inherited"), ({"dtype": "float16"}, "inherited")],
)
def test_a_draft_that_a_client_could_steer_into_nan_pages_nobody(scripted, options, outcome):
    engine = scripted(**options)
    request = engine.add("a", [1])
    engine.step()
    request.spec_token_ids = [2]
    engine.scheduler.num_spec_tokens = 1
    engine.step(a=DEAD)
    assert getattr(tally(engine.step()["a"]), outcome) == 1


def mooncake(role, mode):
    options = {"transfer_mode": mode}
    return {
        "kv_connector": "MooncakeConnector",
        "kv_role": role,
        "kv_connector_extra_config": options,
    }


LAYERWISE = mooncake("kv_producer", "layerwise")
NESTED = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_producer",
    "kv_connector_extra_config": {"connectors": [LAYERWISE]},
}


@pytest.mark.parametrize("verdict", [DAMAGED, DEAD])
@pytest.mark.parametrize("connector", [LAYERWISE, NESTED], ids=["alone", "nested"])
def test_a_layerwise_producer_ends_the_request_and_lives(scripted, connector, verdict):
    from vllm.config import KVTransferConfig

    engine = scripted(kv_transfer_config=KVTransferConfig(**connector))
    engine.add("a", PREFIX), engine.add("neighbour", [1])
    failed = engine.step(a=verdict)["a"]
    assert "KV connector cannot recompute" in failed.stop_reason
    assert tally(failed).retries == 0
    assert engine.step()["neighbour"].new_token_ids == [TOKEN]


@pytest.mark.parametrize("setting", [("kv_producer", "request"), ("kv_consumer", "layerwise")])
def test_other_mooncake_engines_heal(scripted, setting):
    from vllm.config import KVTransferConfig

    engine = scripted(kv_transfer_config=KVTransferConfig(**mooncake(*setting)))
    engine.add("a", PREFIX)
    engine.step(a=DEAD)
    assert tally(engine.step()["a"]).healed == 1

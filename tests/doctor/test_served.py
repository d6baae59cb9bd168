"""The user's own configuration on real engines, with faults that need one of its options."""

import json

import pytest

from tests.support.releases import is_since

pytestmark = pytest.mark.engine

PROMPT = "A secret prompt that fills more than two blocks."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from scripts.harness.tiny import TinyLlama

    return TinyLlama(tmp_path_factory.mktemp("sound-llama"), poisoned=False)


@pytest.fixture(scope="module")
def drafts(model, tmp_path_factory):
    drafter = {"method": "draft_model", "model": model.path}
    if not is_since("0.31"):
        drafter = {"method": "eagle", "model": model.save_eagle(tmp_path_factory.mktemp("eagle"))}
    return "--speculative-config", json.dumps({**drafter, "num_speculative_tokens": 2})


def planted(worker):
    return f"--worker-cls=tests.doctor.workers.{worker}"


def switched_off(report):
    return [run["switched_off"] for run in report["served"]["runs"]]


def rounds(report, run=0):
    return {round_["name"]: round_ for round_ in report["served"]["runs"][run]["rounds"]}


def test_a_sound_server_has_each_feature_exercised_and_audited(doctor, model, drafts):
    code, report = doctor(
        model.path, *drafts, "--prompt", PROMPT, "--safe-sampler-policy=off", new_tokens=5
    )
    assert (code, report["cause"], switched_off(report)) == (0, None, [[]])
    assert report["served"]["runs"][0]["on"] == ["prefix_cache", "speculation", "async_scheduling"]
    alone, batch, again = rounds(report).values()
    assert [it["matches"] for it in (alone, batch, again)] == [1, 10, 6]
    assert (alone["cached_tokens"], alone["decoded_tokens"], alone["largest_batch"]) == (0, 4, 1)
    assert batch["largest_batch"] > 4
    assert again["cached_tokens"] > 256
    assert batch["drafted_tokens"] > 0
    if is_since("0.31"):
        assert batch["accepted_tokens"] > 0
        assert report["served"]["unchecked"] == []
    else:  # That drafter is nearly always wrong.
        assert report["recommendation"].endswith("speculation, since no draft was accepted.")


def test_what_the_probes_cannot_reach_is_not_passed(doctor, model, tmp_path):
    connector = {"kv_connector": "AbsentConnector", "kv_role": "kv_both"}
    code, report = doctor(
        model.path,
        *("--block-size=128", "--max-model-len=128", "--num-gpu-blocks-override=2"),
        *("--kv-transfer-config", json.dumps(connector), "-dp=2"),
    )
    assert (code, report["healthy"]) == (0, True)
    unchecked = report["recommendation"].partition("Not checked: ")[2]
    assert "whose audits were skipped (load" in unchecked
    assert "the prefix cache, since no probe hit it" in unchecked
    assert "batching, since no two probes ran in one step" in unchecked
    assert "--data-parallel-size, --kv-transfer-config, which the doctor leaves out" in unchecked


def test_each_adapter_is_served_and_audited(doctor, model, tmp_path):
    adapters = (f"{name}={model.save_lora(tmp_path / name, 0.01)}" for name in "ab")
    code, report = doctor(model.path, "--enable-lora", "--lora-modules", *adapters)
    assert (code, report["served"]["unchecked"]) == (0, [])
    for name in "adapter a", "adapter b":
        # The base model's blocks of the same prompt are cached, and an adapter has its own.
        assert (rounds(report)[name]["matches"], rounds(report)[name]["cached_tokens"]) == (1, 0)


def test_wrong_kv_from_a_cache_hit(doctor, model):
    code, report = doctor(model.path, planted("WrongCacheHits"), "--prompt", PROMPT)
    assert (code, report["cause"], report["served"]["options"]) == (1, "option", ["prefix_cache"])
    assert report["recommendation"].startswith("Serve with --no-enable-prefix-caching: ")
    assert "wrong but finite output" in report["recommendation"]
    assert switched_off(report) == [[], [], ["prefix_cache"], ["prefix_cache"]]
    assert [bool(it["mismatches"]) for it in rounds(report).values()] == [False, False, True]
    assert rounds(report, -1)["again"]["cached_tokens"] == 0
    assert "secret" not in json.dumps(report)


def test_nan_with_drafts_is_found_though_the_guard_heals_it(doctor, model, drafts):
    code, report = doctor(model.path, *drafts, planted("NanWithDrafts"), "--max-model-len=24")
    assert (code, report["cause"], report["served"]["options"]) == (1, "option", ["speculation"])
    assert report["recommendation"].startswith("Serve without --speculative-config: ")
    assert switched_off(report) == [[], [], ["prefix_cache"], ["speculation"], ["speculation"]]
    assert rounds(report)["alone"]["faults"] == {"short": "healed"}


def test_nan_in_compiled_code(doctor, model, monkeypatch):
    """A CPU captures no CUDA graph, but the same flag governs torch.compile, which does run."""
    from vllm.engine.arg_utils import EngineArgs

    from vllm_safe_sampler.doctor import arguments

    class MayCompile(EngineArgs):
        def __setattr__(self, name, value):
            """`--no-gpu` sets `enforce_eager`, whatever was asked for."""
            if name != "enforce_eager" or name not in vars(self):
                super().__setattr__(name, value)

    monkeypatch.setattr(arguments, "EngineArgs", MayCompile)
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Dynamo without a C++ compiler.
    code, report = doctor(model.path, "--no-enable-prefix-caching", planted("NanWhenCompiled"))
    assert (code, report["cause"], report["served"]["options"]) == (1, "option", ["cuda_graphs"])
    assert report["recommendation"].startswith("Serve with --enforce-eager: ")
    assert switched_off(report) == [[], [], ["cuda_graphs"], ["cuda_graphs"]]
    assert rounds(report)["alone"]["faults"] == {"short": "invalid_logits"}


def test_a_pooling_model_is_checked_for_nan(doctor, model):
    options = "--runner=pooling", "--convert=embed", planted("NanWithCacheHits")
    code, report = doctor(model.path, *options)
    assert (code, report["cause"], report["served"]["options"]) == (1, "option", ["prefix_cache"])
    assert rounds(report)["again"]["faults"]["after long"] == "healed"


def test_an_engine_that_dies_is_a_finding(model, tmp_path, monkeypatch):
    from vllm_safe_sampler.doctor.results import Job
    from vllm_safe_sampler.doctor.served import advice, search

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    job = Job([model.path, planted("DiesOfCacheHits"), "--max-model-len=48"], [])
    run = search.run_once(job, [], lambda stage, done: None)
    (log,) = tmp_path.glob("doctor-*.log")
    assert run.has_fault
    assert "prefix_cache" in run.on
    assert run.rounds[0].matches == 1  # What it had seen has outlived it.
    assert advice.symptoms(run).startswith("a crash: the engine was killed")
    assert advice.symptoms(run).endswith(str(log))


def test_arguments_that_vllm_refuses_only_as_served(run_in_process, model):
    drafts = "--speculative-config", '{"method": "ngram"}'
    code, stdout, _ = run_in_process(model.path, *drafts, "--max-model-len=12", "--json")
    report = json.loads(stdout)
    assert (code, report["healthy"], report["cause"]) == (2, False, "not_started")
    assert "num_speculative_tokens" in report["recommendation"]
    assert report["examined"]["layers"]

"""The call sequences of TRL, OpenRLHF and verl, with weights that are bad, cured or gone.

All three push weights with `model.load_weights`, in many calls, and reset the prefix cache.
"""

import asyncio
import json
import os
import pickle
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.server import ON_WORKERS
from scripts.harness.tiny import TinyLlama
from vllm_safe_sampler import check_weights, stats

pytestmark = pytest.mark.engine

FINDING = "rank 0, the model: model.norm.weight: 1 NaN in row 3"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return TinyLlama(tmp_path_factory.mktemp("good"), poisoned=False)


@pytest.fixture(scope="module")
def bad(tmp_path_factory):
    bad = TinyLlama(tmp_path_factory.mktemp("bad"), poisoned=False)
    bad.model.model.norm.weight[3] = torch.nan
    bad.model.save_pretrained(bad.path)
    return bad


class TestLLM:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, good):
        with engine(good.path, logprobs_mode="processed_logprobs") as llm, fault(llm, "real_sleep"):
            yield llm

    def sync_as_trl(self, llm, checkpoint):
        model = llm.llm_engine.model_executor.driver_worker.model_runner.model
        for name, weight in load_file(f"{checkpoint.path}/model.safetensors").items():
            model.load_weights([(name, weight)])
        llm.reset_prefix_cache()

    def test_a_pushed_nan_is_named_by_one_scan_and_forgotten_once_cured(self, llm, good, bad, log):
        llm.collective_rpc("count_scans")
        self.sync_as_trl(llm, good)
        assert generate(llm, "hello")[0].token_ids == good.greedy("hello", 6)
        assert llm.collective_rpc("count_scans") == [1]

        self.sync_as_trl(llm, bad)
        assert generate(llm, "hello")[0].finish_reason == "error"
        assert log[0].endswith(f"non-finite weights on {FINDING}")
        assert log[-1].endswith(FINDING)
        assert stats(llm)["weight_findings"] == check_weights(llm) == [FINDING]

        self.sync_as_trl(llm, good)
        with fault_for_one_step(llm):
            assert generate(llm, "hello")[0].safe_sampler["retries"] == 1
        assert "retrying" in log[-1] and NORM not in log[-1]

    def test_weights_written_in_place_are_named_when_a_fault_lasts_and_never_after_the_cure(
        self, llm, log
    ):
        llm.collective_rpc("write_in_place", args=(NORM, 3, torch.nan))
        assert generate(llm, "hello")[0].finish_reason == "error"
        assert "ended" in log[-1] and log[-1].endswith(FINDING)
        llm.collective_rpc("write_in_place", args=(NORM, 3, 1.0))
        with fault_for_one_step(llm):
            generate(llm, "hello")
        assert "retrying" in log[-1] and NORM not in log[-1]
        assert stats(llm)["weight_findings"] == []

    def test_an_update_among_running_requests_is_scanned_once_it_is_over(
        self, llm, good, monkeypatch
    ):
        from vllm import SamplingParams

        from vllm_safe_sampler.worker import findings

        monkeypatch.setattr(findings, "QUIET_SECONDS", 1000)
        llm.llm_engine.add_request("0", "hello", SamplingParams(max_tokens=12, ignore_eos=True))
        llm.llm_engine.step()
        llm.collective_rpc("count_scans")
        for part in "model.embed", "model.layers.0", "model.layers.1", "lm_head":
            llm.collective_rpc("push_weights", args=(good.path, part))
            llm.llm_engine.step()
        assert llm.collective_rpc("count_scans") == [0]
        monkeypatch.setattr(findings, "QUIET_SECONDS", 0)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
        assert llm.collective_rpc("count_scans") == [1]

    def test_trls_sleep_cycle_reads_nothing_that_is_asleep(self, llm, good, log):
        llm.sleep(level=2)
        assert stats(llm)["weight_findings"] == []
        with pytest.raises(RuntimeError, match="asleep"):
            check_weights(llm)
        llm.wake_up(tags=["weights"])
        self.sync_as_trl(llm, good)
        llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])
        assert generate(llm, "hello")[0].token_ids == good.greedy("hello", 6)
        assert log == []

    def test_waking_with_no_reload_is_an_error_that_says_so(self, llm, good):
        llm.sleep(level=2)
        llm.wake_up()
        (output,) = generate(llm, "hello")
        self.sync_as_trl(llm, good)
        assert (output.token_ids, output.finish_reason) == ([], "error")
        assert output.stop_reason.startswith("invalid_logits: ")
        assert "level-2 sleep has discarded its weights" in output.stop_reason
        assert generate(llm, "hello")[0].token_ids == good.greedy("hello", 6)


def fault_for_one_step(llm):
    """Leaves other faults planted."""
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    stock, values = model.compute_logits, iter([torch.nan])
    return mock.patch.object(model, "compute_logits", lambda *args: stock(*args) * next(values, 1))


class Replica:
    """An `AsyncLLM`, called from plain code."""

    def __init__(self, llm, run):
        self.llm, self.run = llm, run

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.run(getattr(self.llm, method)(*args, **kwargs))

    def push(self, checkpoint):
        for part in "model.", "lm_head":
            self.collective_rpc("push_weights", args=(checkpoint.path, part))

    def why_unready(self, timeout_s=20):
        from vllm.v1.engine.exceptions import EngineUnhealthyError

        try:
            self.check_health_generate(timeout_s)
        except EngineUnhealthyError as error:
            return error.reason

    def until_ready(self):
        for _ in range(300):
            if self.why_unready() is None:
                return
            self.run(asyncio.sleep(0.1))
        pytest.fail("it stayed unready")

    def tokens(self, prompt):
        from vllm import SamplingParams

        async def collect():
            params = SamplingParams(temperature=0, max_tokens=3)
            return [out async for out in self.llm.generate(prompt, params, uuid.uuid4().hex)][-1]

        return self.run(collect()).outputs[0].token_ids

    def gauge(self, name):
        from prometheus_client import REGISTRY

        return REGISTRY.get_sample_value(name, {"model_name": "policy", "engine": "0"})


class TestAsyncLLM:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, bad):
        with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(ON_WORKERS)
            from vllm import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM

            extension = "planted_faults.Faults"
            args = AsyncEngineArgs(
                bad.path, served_model_name="policy", worker_extension_cls=extension
            )
            with asyncio.Runner() as runner:
                replica = Replica(AsyncLLM.from_engine_args(args), runner.run)
                replica.first_answers = [replica.why_unready(1), replica.why_unready()]
                replica.collective_rpc("plant", args=(json.dumps({"kind": "real_sleep"}),))
                yield replica
                replica.llm.shutdown()

    @pytest.fixture
    def replica(self, started, good):
        started.push(good)
        started.until_ready()
        return started

    def test_a_nan_checkpoint_is_never_ready_though_no_request_has_failed(self, started):
        assert started.first_answers == ["canary_pending", "invalid_logits"]

    def test_openrlhf_pushes_a_nan_and_then_its_cure(self, replica, good, bad):
        def broadcast(checkpoint):
            replica.sleep(level=1)
            replica.wake_up(tags=["weights"])
            replica.reset_prefix_cache()
            replica.push(checkpoint)
            assert replica.why_unready() == "sleeping"
            replica.wake_up(tags=["kv_cache"])

        broadcast(bad)
        assert replica.run(check_weights(replica.llm)) == [FINDING]
        assert replica.gauge("safe_sampler_weight_findings") == 1
        assert replica.why_unready() == "invalid_logits"
        with pytest.raises(vllm_safe_sampler.InvalidLogitsError) as caught:
            replica.tokens("hello")
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # Through Ray.
        assert replica.run(stats(replica.llm))["errors"]["invalid_logits"] > 0

        broadcast(good)
        replica.until_ready()
        assert replica.tokens("hello") == good.greedy("hello", 3)
        assert replica.run(stats(replica.llm))["weight_findings"] == []
        assert replica.gauge("safe_sampler_weight_findings") == 0

    def test_openrlhf_updates_while_generation_is_paused(self, replica, bad):
        replica.pause_generation(mode="keep")
        replica.reset_prefix_cache()
        replica.push(bad)
        replica.resume_generation()
        assert replica.why_unready() == "invalid_logits"

    def test_verl_puts_workers_to_sleep_behind_the_engines_back(self, replica, good):
        def wake():
            for tag in "weights", "kv_cache":
                replica.collective_rpc("wake_up", kwargs={"tags": [tag]})

        replica.collective_rpc("sleep", kwargs={"level": 2})
        wake()
        assert replica.why_unready() == "invalid_logits"  # The weights are gone.

        # The canary keeps trying a broken engine, and must stop while its memory is asleep.
        replica.collective_rpc("sleep", kwargs={"level": 2})
        before = replica.run(stats(replica.llm))["faults"]
        replica.run(asyncio.sleep(3.5))
        assert replica.run(stats(replica.llm))["faults"] == before
        wake()
        replica.push(good)
        assert replica.reset_prefix_cache()
        replica.until_ready()
        assert replica.tokens("hello") == good.greedy("hello", 3)

    def test_ray_serves_check_from_the_docs_fails_only_for_a_broken_model(self, replica, bad):
        page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
        code = page.partition("### Ray Serve")[2].split("```")[1].removeprefix("python")
        exec(code, names := {})
        deployment = object.__new__(names["Model"].func_or_class)
        vars(deployment)["engine"] = replica.llm

        replica.run(deployment.check_health())
        replica.sleep(level=1)
        replica.run(deployment.check_health())
        replica.wake_up()
        replica.push(bad)
        with pytest.raises(Exception, match="unusable logits"):
            replica.run(deployment.check_health())

"""Behind the Rust frontend, none of our frontend runs, and the engine protects itself."""

import re

import openai
import pytest

from scripts.harness.server import WITH_FAULTS, serve, wait_until
from scripts.harness.tiny import EOS, POISON
from tests.support.releases import is_since

pytestmark = pytest.mark.engine


def test_faults_heal_or_fail_and_nothing_is_repaired(tiny_llama):
    with serve(tiny_llama.path, *WITH_FAULTS, env={"VLLM_USE_RUST_FRONTEND": "1"}) as server:

        def assert_fails(status, name, prompt, **params):
            with pytest.raises(openai.APIStatusError) as caught:
                server.complete(prompt, **params)
            # It passes on only the message of a 400, and before 0.33 every error is a 500.
            if status == 400 and is_since("0.33"):
                assert (caught.value.status_code, name in caught.value.message) == (400, True)
            else:
                assert caught.value.status_code == 500
                wait_until(lambda: re.search(f"safe sampler: .*{name}", server.log))

        assert "RustFrontend" in server.log
        assert_fails(500, "invalid_logits", "hi" + POISON)
        assert_fails(400, "no_allowed_token", "hi", allowed_token_ids=[EOS], min_tokens=1)
        assert_fails(400, "allowed_token_ids", "hi", allowed_token_ids=list(range(1200)))
        with server.fault("head", rows=[9]):
            assert_fails(500, "could not say so", "hello")
        with server.fault("attention", steps=[1]) as struck:
            assert server.complete("hello").token_ids == tiny_llama.greedy("hello", 6)
        assert struck

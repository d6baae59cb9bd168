"""Under policy `off`, each kind of fault has the symptom that the README gives for stock vLLM."""

import openai
import pytest

from scripts.harness.server import WITH_FAULTS, serve, wait_until
from scripts.harness.tiny import EOS, POISON
from tests.support.replies import LONG, mark

pytestmark = pytest.mark.engine

GARBAGE = 0  # The maximum of a row of NaN.


def test_stock_answers_wrongly_with_200_and_dies_of_one_request(tiny_llama):
    """One test, since stock's faults outlast their requests and the last one ends the server."""
    with serve(tiny_llama.path, *WITH_FAULTS, "--safe-sampler-policy", " OFF") as server:

        def tokens(prompt, **params):
            choice = server.complete(prompt, 3, ignore_eos=True, **params)
            assert mark(choice) is None
            return choice.token_ids

        assert tokens("hello") == tiny_llama.greedy("hello", 3)
        assert "safe sampler active" not in server.log

        assert tokens("hi" + POISON) == [GARBAGE] * 3

        with server.fault("attention", steps=[0]):
            assert tokens(LONG + "a") == [GARBAGE] * 3
        assert tokens(LONG + "b") == [GARBAGE] * 3  # From the prefix cache.

        banned = {"allowed_token_ids": [65], "bad_words": ["a"]}
        assert tokens("hi", **banned)[0] != 65

        with server.fault("head", rows="all"):
            assert tokens("hello") == [GARBAGE] * 3
            assert server.is_alive()

        with pytest.raises(openai.InternalServerError):
            server.complete("hi", allowed_token_ids=list(range(EOS, 1200)))
        wait_until(lambda: not server.is_alive())

"""What tests send to a server, and expect of its replies."""

import openai
import pytest

RETRIED = {"repaired_steps": 0, "retries": 1}
LONG = "This prompt is long enough to take several chunks of prefill. "


def mark(choice):
    return choice.model_extra.get("safe_sampler")


def assert_fails(server, status, text, *args, **params):
    with pytest.raises(openai.APIStatusError, match=text) as caught:
        server.complete(*args, **params)
    assert caught.value.status_code == status
    return caught.value

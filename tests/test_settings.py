import pytest

from vllm_safe_sampler import settings


@pytest.mark.parametrize(
    ("text", "policy"), [("", "repair"), ("STRICT", "strict"), (" Off\r\n", "off")]
)
def test_policy_as_people_type_it(monkeypatch, text, policy):
    monkeypatch.setenv(settings.POLICY, text)
    assert settings.policy() == policy
    assert settings.is_on() == (policy != "off")


def test_wrong_policy_lists_the_choices_and_does_not_disarm(monkeypatch):
    monkeypatch.setenv(settings.POLICY, "of")
    assert settings.is_on()
    with pytest.raises(ValueError, match="repair, strict, observe, off; got 'of'"):
        settings.current()


def test_switches(monkeypatch):
    monkeypatch.setenv(settings.FUSED_GPU, " True ")
    assert settings.fused_on_gpu()
    monkeypatch.setenv(settings.FUSED_GPU, "maybe")
    with pytest.raises(ValueError, match="SAFE_SAMPLER_FUSED_GPU must be 1 or 0"):
        settings.current()

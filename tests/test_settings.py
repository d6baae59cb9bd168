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


@pytest.mark.parametrize(
    ("text", "fraction"),
    [
        ("", 0),
        ("0.0", 0),
        (" OFF\r\n", 0),
        ("0%", 0),
        (".01", 0.01),
        (" 10 % ", 0.1),
        ("1e-3", 1e-3),
        ("1", 1),
        ("1.0", 1),
    ],
)
def test_audit_fraction_as_people_type_it(monkeypatch, text, fraction):
    monkeypatch.setenv(settings.AUDIT, text)
    assert (settings.audit_fraction(), settings.audits()) == (fraction, fraction > 0)
    monkeypatch.setenv(
        settings.AUDIT, settings.current()[settings.AUDIT]
    )  # As another node gets it.
    assert (settings.audit_fraction(), settings.audits()) == (fraction, fraction > 0)


@pytest.mark.parametrize("text", ["10", "-0.1", "nan", "0,01", "true", "101%"])
def test_wrong_audit_fraction_says_what_is_expected(monkeypatch, text):
    monkeypatch.setenv(settings.AUDIT, text)
    with pytest.raises(ValueError, match=f"fraction from 0 to 1, such as 0.01 or 1%; got '{text}'"):
        settings.current()

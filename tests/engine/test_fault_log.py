from types import SimpleNamespace

from vllm_safe_sampler.engine import fault_log


def test_lines_are_limited_unforgeable_and_account_for_the_rest(monkeypatch):
    lines = []
    monkeypatch.setattr(fault_log.logger, "warning", lambda text, *args: lines.append(text % args))
    log = fault_log.FaultLog(ask_ranks=None)
    request = SimpleNamespace(request_id="a\nb", num_prompt_tokens=3, lora_request=None)
    for _ in range(fault_log.LINES_PER_WINDOW + 5):
        log.write(request, "dead row", lambda: ["a finding"])
    assert len(lines) == fault_log.LINES_PER_WINDOW
    assert "\n" not in lines[0] and lines[0].endswith("; a finding")
    monkeypatch.setattr(fault_log, "WINDOW_SECONDS", 0)
    log.write(request, "empty row")
    assert lines[-1].endswith("); 5 earlier faults were not logged")

def test_vllms_check_for_waits_is_lifted_only_inside(monkeypatch):
    from vllm.utils import gpu_sync_debug

    from vllm_safe_sampler.worker.waiting import allowed_to_wait

    monkeypatch.setattr(gpu_sync_debug, "_SYNC_CHECK_MODE", "error")
    monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
    with allowed_to_wait():
        assert gpu_sync_debug._allow_depth.get() == 1
    assert gpu_sync_debug._allow_depth.get() == 0

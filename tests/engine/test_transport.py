import pickle
from types import SimpleNamespace

import pytest

from scripts.harness.fuzz.cases import nested

pytestmark = pytest.mark.slow


def test_what_the_engine_cannot_pickle_is_left_for_the_worker_to_refuse():
    from vllm.sampling_params import SamplingParams

    from vllm_safe_sampler.engine.transport import replace_unsendable
    from vllm_safe_sampler.worker.parameters import require_usable

    refused = []
    for depth in range(100, 700, 7):
        params = SamplingParams()
        params.extra_args = nested(depth)
        replace_unsendable(new := SimpleNamespace(sampling_params=params))
        sent = pickle.loads(pickle.dumps([[new]]))[0][0]
        if new.sampling_params is not params:
            refused.append(depth)
            with pytest.raises(TypeError):
                require_usable(sent.sampling_params, 10)
    assert 100 < min(refused) < 600 < max(refused)

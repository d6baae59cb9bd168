import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from scripts.harness.offline import engine
from vllm_safe_sampler.worker import weights
from vllm_safe_sampler.worker.weights import Finding, scan_lora, scan_model

pytestmark = pytest.mark.slow  # They import vLLM's layers.

FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return module


def rows_of(finding):
    return [row for first, last in finding.rows for row in range(first, last + 1)]


def with_nan(shape, *where):
    tensor = torch.ones(shape)
    tensor[where] = torch.nan
    return tensor


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8]),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 728), st.sampled_from([math.nan, math.inf, -math.inf]))),
    st.sampled_from([1, 5, 1000]),
)
def test_it_counts_what_isfinite_counts(dtype, shape, faults, block_size):
    tensor = torch.ones(shape)
    for index, value in faults:
        tensor.view(-1)[index % tensor.numel()] = value
    tensor = tensor.to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_BLOCK_SIZE", block_size)
        findings = scan_model(holding(weight=tensor))
    plain = tensor.float().reshape(len(tensor), -1)
    rows = (~plain.isfinite()).any(dim=1).nonzero()[:, 0].tolist()
    expected = [(rows, plain.isnan().sum(), plain.isinf().sum())] if rows else []
    assert [(rows_of(it), it.num_nans, it.num_infs) for it in findings] == expected


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_code_among_all_the_finite_ones(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    is_finite = codes.view(dtype).float().isfinite()
    tensors = {f"w{code}": torch.cat([codes[is_finite], code[None]]).view(dtype) for code in codes}
    found = [it.tensor for it in scan_model(holding(**tensors))]
    assert found == [f"w{code}" for code in codes[~is_finite]]


def test_a_sum_that_overflows_is_no_finding():
    assert scan_model(holding(weight=torch.full((4, 64), 60_000, dtype=torch.float16))) == []


def test_what_is_not_finite_by_design_is_no_finding():
    from vllm.model_executor.model_loader.weight_utils import make_attention_sink
    from vllm.model_executor.utils import retire_parameter

    layer = holding(input_scale=torch.full((3,), torch.nan))
    layer.sinks = make_attention_sink(4)
    layer.register_buffer("causal_mask", torch.full((2, 2), -torch.inf))
    assert [it.tensor for it in scan_model(layer)] == ["input_scale"]
    retire_parameter(layer, "input_scale")
    assert scan_model(layer) == []
    layer.sinks.data[2] = torch.nan
    assert scan_model(layer) == [Finding("sinks", ((2, 2),), num_nans=1, num_infs=0)]


def test_quantisation_scales():
    layer = holding(
        qweight=torch.full((4,), 255, dtype=torch.uint8),
        w2_weight_scale=torch.tensor([127, 255], dtype=torch.uint8),
    )
    layer.register_buffer("_k_scale", torch.tensor(torch.inf))
    assert list(map(str, scan_model(layer))) == [
        "w2_weight_scale: 1 NaN in row 1",
        "_k_scale: 1 infinite in row 0",
    ]


@pytest.mark.parametrize(
    ("weights_per_scale", "nan_rows"), [(32, [255]), (16, [127, 255])], ids=["MXFP4", "NVFP4"]
)
def test_scales_stored_as_e4m3_are_read_in_their_own_format(weights_per_scale, nan_rows):
    every_code = torch.arange(256, dtype=torch.uint8).view(256, 1, 1)
    experts = holding(
        w13_weight=torch.full((256, 1, weights_per_scale // 2), 255, dtype=torch.uint8),
        w13_weight_scale=every_code.view(torch.float8_e4m3fn),
    )
    findings = scan_model(nn.ModuleDict({"experts": experts}))
    assert [(it.tensor, rows_of(it)) for it in findings] == [("experts.w13_weight_scale", nan_rows)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_no_healthy_scale_in_marlins_own_format_is_a_finding(dtype):
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    healthy = torch.arange(128, dtype=torch.uint8).clamp(max=126).view(torch.float8_e4m3fn)
    stored, _ = marlin_utils_fp4.nvfp4_marlin_process_scales(healthy.to(dtype).view(4, 32))
    assert stored.dtype == torch.float8_e4m3fn
    assert scan_model(holding(weight_scale=stored)) == []


def test_a_weight_that_a_kernel_wants_transposed_keeps_its_rows():
    (finding,) = scan_model(holding(weight=with_nan((6, 4), 5).T))
    assert finding.rows == ((5, 5),)


def test_odd_tensors_are_passed_over_or_looked_into():
    offloaded = torch.ones(4, 4)
    model = holding(
        meta=torch.empty(4, 4, device="meta"),
        empty=torch.empty(0, 4),
        offloaded=offloaded,
        sparse=torch.eye(3).to_sparse(),
        fp4=torch.full((4,), 255, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        wrapper=TwoTensor(torch.ones(3), with_nan(3, 1)),
        strided=with_nan((4, 6), 2, 2)[:, ::2],
    )
    model.register_buffer("unset_scale", None)
    offloaded.untyped_storage().resize_(0)
    assert [(it.tensor, rows_of(it)) for it in scan_model(model)] == [
        ("wrapper.b", [1]),
        ("strided", [2]),
    ]


class Traffic(TorchDispatchMode):
    """Counts the elements that operations read from `source`, and the largest thing they make."""

    def __init__(self, source):
        super().__init__()
        self.address, self.read, self.largest = source.untyped_storage().data_ptr(), 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.is_tensor(result):
            self.largest = max(self.largest, result.numel())
            if torch.is_tensor(args[0]) and args[0].untyped_storage().data_ptr() == self.address:
                self.read += args[0].numel()
        return result


def test_a_tied_weight_is_read_once_and_never_copied(monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_SIZE", 1024)
    weight = torch.ones(256, 256, dtype=torch.bfloat16)
    model = nn.ModuleDict({"embedding": holding(weight=weight), "head": holding(weight=weight)})
    with Traffic(weight) as traffic:
        assert scan_model(model) == []
    assert traffic.read == weight.numel()
    weight[:] = torch.nan
    with Traffic(weight) as traffic:
        assert [it.tensor for it in scan_model(model)] == ["embedding.weight"]
    assert traffic.largest <= 1024


def test_a_finding_is_one_short_line_however_scattered():
    tensor = with_nan((5000, 2), slice(10, None, 2))
    tensor[:3] = torch.inf
    (finding,) = pickle.loads(pickle.dumps(scan_model(holding(weight=tensor))))
    assert str(finding) == (
        "weight: 4,990 NaN and 6 infinite in rows 0-2, 10, 12, 14, 16, 18 and 2,490 more"
    )


@pytest.fixture
def second_of_four_ranks(monkeypatch):
    """vLLM's layers ask only for these two numbers as they are built and loaded."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=4, rank_in_group=1))
    with set_current_vllm_config(VllmConfig()):
        yield


def test_rows_of_a_sharded_vocabulary_are_token_ids(second_of_four_ranks):
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    head = ParallelLMHead(120, 8, padding_size=256)
    head.weight_loader(head.weight, with_nan((120, 8), [3, 70, 71, 119]))
    head.weight.data[-1] = torch.nan  # Padding, whose logits are cut off.
    assert list(map(str, scan_model(head))) == ["weight: 24 NaN in token ids 70-71, 119"]


def test_rows_of_a_sharded_projection_are_those_of_the_whole(second_of_four_ranks):
    from vllm.model_executor.layers.linear import QKVParallelLinear

    layer = QKVParallelLinear(8, head_size=4, total_num_heads=4, total_num_kv_heads=2, bias=False)
    whole = with_nan((16 + 8 + 8, 8), [0, 5, 17, 21, 26])
    for shard, part in zip("qkv", whole.split([16, 8, 8]), strict=True):
        layer.weight.weight_loader(layer.weight, part, shard)
    assert [rows_of(it) for it in scan_model(layer)] == [[5, 17, 26]]


@pytest.mark.engine
def test_a_served_model_and_its_adapters(tiny_llama, tmp_path):
    from vllm.lora.request import LoRARequest

    def scan(worker):
        runner = worker.model_runner
        adapters = [
            runner.lora_manager._load_adapter(
                LoRARequest(scale, 1, tiny_llama.save_lora(tmp_path / scale, scale))
            )
            for scale in ("1", "nan")
        ]
        return [list(map(str, it)) for it in (scan_model(runner.model), *map(scan_lora, adapters))]

    with engine(tiny_llama.path, enable_lora=True) as llm:
        assert llm.collective_rpc(scan)[0] == [
            [f"model.embed_tokens.weight: 64 NaN in token id {tiny_llama.poison_id}"],
            [],
            ["model.layers.0.self_attn.q_proj.lora_b: 512 NaN in rows 0-63"],
        ]

"""How far SmolLM2 is from float32 when served, and its twins with other sizes of activations."""

import copy
import functools
import inspect
import json
import os
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch

from bench.engine import MODEL, in_confined_process
from bench.report import Table
from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import hooks

# The last shows what the flag costs a model whose activations are small already.
TWINS = {"Original": 1, "16 times the activations": 16, "1/64 of the activations": 1 / 64}
TOKENS_PER_TEXT = 320
TEXTS = [
    "The ferry left an hour late, and by then the fog had swallowed the far shore. Mara stood at "
    "the rail with her grandfather's letters in a biscuit tin. She had read all but the last. "
    '"You\'ll want to be inside," said the deckhand, coiling a rope. "It gets worse past the '
    'lighthouse." She nodded and stayed where she was. Somewhere below, an engine coughed, a child '
    "laughed, and a radio was giving the football results in a language that she had once spoken. "
    "When the island appeared it was smaller than she remembered, and every window was lit.",
    "<|im_start|>user\nA train leaves at 14:35 and covers 217 km at 124 km/h. When does it arrive?"
    "<|im_end|>\n<|im_start|>assistant\nThe trip takes 217 / 124 = 1.75 hours, which is 1 hour and "
    "45 minutes. It arrives at 16:20.<|im_end|>\n<|im_start|>user\nNow solve x^2 - 5x + 6 = 0, and "
    "give the result as JSON.<|im_end|>\n<|im_start|>assistant\nIt factors as (x - 2)(x - 3) = 0, "
    'so:\n```json\n{"roots": [2, 3], "discriminant": 1}\n```<|im_end|>\n',
    "Der Zug nach München fällt heute wegen eines Sturms aus. Bitte nehmen Sie den Bus vor dem "
    "Bahnhof.\nLe marché ouvre à sept heures, mais les meilleurs fromages sont vendus avant midi.\n"
    "Mañana iremos a la playa si no llueve, y después cenaremos con los abuelos.\n"
    "Библиотека закрывается в девять вечера.\n今天天气很好。我们去公园散步吧。\n"
    "駅までの道を教えてください。",
    "Photosynthesis converts light into chemical energy. In the thylakoid membranes, chlorophyll "
    "absorbs photons and splits water, releasing O2 and producing ATP and NADPH. The Calvin cycle "
    "then fixes carbon dioxide: 6 CO2 + 6 H2O -> C6H12O6 + 6 O2.\n\nPancakes\n- 200 g flour\n"
    "- 2 eggs\n- 300 ml milk\n- a pinch of salt\n\n1. Whisk everything until smooth.\n2. Rest the "
    "batter for 20 minutes.\n3. Fry thin layers in butter, about a minute on each side.",
    # Python's own manual, tables and source.
    *(topics[name] for name in ("exceptions", "objects", "operator-summary")),
    *map(inspect.getsource, (textwrap.dedent, json.JSONEncoder.__init__)),
]


def run(options: Namespace) -> Iterator[Table]:
    results = in_confined_process(measure, options.device)
    rows = [
        [case, "`invalid_logits`" if kl is None else f"{kl:.1e}"]
        for case, kl in results["kl"].items()
    ]
    title = f"Mean KL divergence from transformers' float32, over {results['tokens']:,} tokens"
    yield Table(title, ["SmolLM2-135M", "KL"], rows)


@torch.no_grad()
def measure() -> dict[str, Any]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [tokenizer.encode(text)[:TOKENS_PER_TEXT] for text in TEXTS]
    expected = [model(torch.tensor([ids])).logits[0] for ids in prompts]
    served_kl = functools.partial(_served_kl, prompts, expected)
    kl = {"Original, bfloat16": served_kl(MODEL, "bfloat16", flag=False)}
    for name, factor in TWINS.items():
        with tempfile.TemporaryDirectory() as path:
            _twin(model, factor).save_pretrained(path)
            tokenizer.save_pretrained(path)
            kl[f"{name}, float16"] = served_kl(path, "float16", flag=False)
            kl[f"{name}, float16, with the flag"] = served_kl(path, "float16", flag=True)
    return {"kl": kl, "tokens": sum(map(len, expected))}


def _twin(original: torch.nn.Module, factor: float) -> torch.nn.Module:
    """The same function, with its residual stream and its MLPs' products times `factor`."""
    model = copy.deepcopy(original)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    model.config.rms_norm_eps *= factor**2
    for name, weight in model.named_parameters():
        if name.split(".")[-2] in ("embed_tokens", "o_proj", "up_proj"):
            weight *= factor
    return model


def _served_kl(
    prompts: list[list[int]], expected: list[torch.Tensor], path: str, dtype: str, flag: bool
) -> float | None:
    from vllm import LLM, SamplingParams

    os.environ[settings.FLOAT16] = str(int(flag))
    hooks.arm()
    llm = LLM(path, dtype=dtype, enforce_eager=True, enable_prefix_caching=False, max_model_len=512)
    # Whole rows are taken from the worker: as logprobs, they would be 100 million Python objects.
    (model,), hidden_states = llm.apply_model(lambda model: model), []
    model.register_forward_hook(lambda _, args, output: hidden_states.append(output))
    divergences = []
    try:
        for ids, reference in zip(prompts, expected, strict=True):
            (output,) = llm.generate([ids], SamplingParams(max_tokens=1), use_tqdm=False)
            if str(output.outputs[0].stop_reason).startswith("invalid_logits"):
                return None
            logits = model.compute_logits(hidden_states.pop()[: len(ids)]).cpu()
            true, served = (rows.double().log_softmax(-1) for rows in (reference, logits))
            divergences.append((true.exp() * (true - served)).sum(-1))
    finally:
        llm.llm_engine.engine_core.shutdown()
    return torch.cat(divergences).mean().item()

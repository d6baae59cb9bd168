"""The prompts that the doctor tries on every model."""

import random
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.doctor.results import Probe

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

_NEW_TOKENS, _NEW_TOKENS_AFTER_LONG, _NEW_TOKENS_AFTER_USERS = 48, 8, 128
_LONGEST_ON_GPU, _LONGEST_ON_CPU = 32_768, 768

_SHORT = {
    "short": "The capital of France is",
    "code": 'def mean(values):\n    """Return the average, as in (3 + 4.5) / 2."""\n',
}
# Rare tokens are the least trained. These probes only have to be read, so they get one new token.
# Each has at most 120 bytes, to fit a small context even where a token is a byte.
_RARE_TOKENS = {
    "digits": "3.1415926535 00000000 99999999 1,234,567.80 -6.02e+23 0xFF7F 2031-12-25 ½ ² ٤٢ ४२",
    "europe": "Größe, żółć, çığ, año. Сегодня хорошая погода. Її ім'я. Καλημέρα κόσμε.",
    "west asia": "الطقس جميل اليوم. روز شما بخیر. שלום עולם. Բարեւ. გამარჯობა.",
    "south asia": "आज मौसम अच्छा है। ধন্যবাদ வணக்கம் สวัสดีครับ",
    "east asia": "今天天气很好。謝謝。こんにちは、カメラ。안녕하세요. Tiếng Việt 🙂🚀",
}
_QUESTION = "Translate 你好，世界 and «merci beaucoup», then explain both."  # noqa: RUF001
_REPEATED = "one, two, three, four, five, six, "
# The long prompt is made of these. One text repeated would invite the model to loop.
_PARTS = (
    ("On day {},", "At mile {},", "After {} hours,", "In the year {},", "With {} coins left,"),
    ("the captain", "a young engineer", "our neighbour", "the council", "Dr. Okafor", "nobody"),
    ("repaired", "described", "sold", "measured", "forgot", "painted", "asked about"),
    ("the old bridge", "a box of letters", "the harbour", "three maps", "the orchard's wall"),
    ("before dawn.", "and went home.", "(twice).\n", "in the rain!", "without a word.\n\n"),
)


def from_prompt(text: str) -> Probe:
    return Probe("prompt", _greedy(text), is_users=True, max_tokens=_NEW_TOKENS_AFTER_USERS)


def built_in(tokenizer: "TokenizerLike", max_model_len: int, on_cpu: bool) -> list[Probe]:
    prompts = {name: tokenizer.encode(text) for name, text in _SHORT.items()}
    if isinstance(getattr(tokenizer, "chat_template", None), str):
        # A template's special tokens often give the largest activations of all.
        messages = [{"role": "user", "content": _QUESTION}]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts["chat"] = tokenizer.encode(chat, add_special_tokens=False)
    short = [
        Probe(name, _greedy(token_ids[-max_model_len // 2 :]), max_tokens=_NEW_TOKENS)
        for name, token_ids in prompts.items()
    ]
    room = max(1, max_model_len - _NEW_TOKENS_AFTER_LONG)
    rare = [
        Probe(name, _greedy(tokenizer.encode(text)[:room]), max_tokens=1)
        for name, text in _RARE_TOKENS.items()
    ]
    length = min(room, _LONGEST_ON_CPU if on_cpu else _LONGEST_ON_GPU)
    token_ids = tokenizer.encode(_prose(length))[:length]
    return [*short, *rare, Probe("long", _greedy(token_ids), max_tokens=_NEW_TOKENS_AFTER_LONG)]


def for_adapter(name: str) -> Probe:
    # The base model gets this prompt too, so a cache that mixes the two up will show.
    body = _greedy(_SHORT["code"]) | {"model": name}
    return Probe(f"adapter {name}", body, max_tokens=_NEW_TOKENS)


def continuing(name: str, token_ids: list[int], max_model_len: int) -> Probe:
    """Cut at the end, so that it still begins with what the prefix cache has."""
    room = max(max_model_len // 2, max_model_len - _NEW_TOKENS)
    return Probe(name, _greedy(token_ids[:room]), max_tokens=_NEW_TOKENS)


def repeating(tokenizer: "TokenizerLike", max_model_len: int) -> Probe:
    """Text that is easy to guess, so that even drafts by n-gram are accepted."""
    return continuing("repeats", tokenizer.encode(_REPEATED * 4), max_model_len)


def _greedy(prompt: str | list[int]) -> dict[str, Any]:
    # The penalty is spelled out, since a model's own default could hide a loop.
    return {"prompt": prompt, "max_tokens": 1, "temperature": 0, "repetition_penalty": 1}


def _prose(num_words: int) -> str:
    rng = random.Random(0)
    sentences = (" ".join(map(rng.choice, _PARTS)) for _ in range(num_words // len(_PARTS) + 1))
    return " ".join(sentence.format(rng.randrange(2, 2000)) for sentence in sentences)

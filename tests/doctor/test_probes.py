"""Faults that no English prompt reaches."""

import pytest
from tokenizers import Regex, normalizers
from transformers import LlamaConfig

from tests.patches.models import OVERFLOWING, counting_model, make_tokenizer

pytestmark = pytest.mark.engine


def test_an_overflow_that_only_other_scripts_and_long_numbers_reach(doctor, tmp_path):
    counting_model(LlamaConfig).save_pretrained(tmp_path)
    tokenizer = make_tokenizer()
    rare = Regex(r"[\p{Cyrillic}\p{Arabic}\p{Devanagari}\p{Hangul}]+|[0-9]{8}")
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(rare, f" w{OVERFLOWING} ")
    tokenizer.save_pretrained(tmp_path)

    code, report = doctor(tmp_path, "--dtype=float16")

    assert (code, report["healthy"], report["cause"]) == (1, False, "overflow")
    answers = report["examined"]["answers"]
    faulty = [answer["probe"] for answer in answers if answer["first_bad_output"]]
    assert faulty == ["digits", "europe", "west asia", "south asia", "east asia"]

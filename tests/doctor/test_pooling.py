"""The doctor on models that write no text."""

import json

import pytest

from tests.support.pooling import BAD, GOOD

pytestmark = pytest.mark.engine


def test_the_bad_word_its_weight_and_its_input_are_named(doctor, embedder, tmp_path):
    (tmp_path / "body.json").write_text(json.dumps({"input": [GOOD[0], BAD]}))
    code, report = doctor(embedder.path, "--request", tmp_path / "body.json")
    assert (code, report["cause"]) == (1, "bad_weights")
    assert "word_embeddings" in report["recommendation"]
    (faulty,) = [answer for answer in report["examined"]["answers"] if answer["first_bad_output"]]
    assert faulty["probe"] == "request 2"
    assert faulty["error"].startswith("invalid_output: ")
    assert faulty["first_bad_output"]["position"] == 4  # After [CLS] I ate a.


def test_a_sound_cross_encoder_is_healthy(doctor):
    code, report = doctor("cross-encoder/ms-marco-MiniLM-L6-v2", "--prompt", BAD)
    assert (code, report["healthy"], report["examined"]["missing_weights"]) == (0, True, [])
    assert report["recommendation"].endswith("since a pooling model cannot be audited.")


def test_a_chat_request_is_refused_with_what_to_send(run_in_process, embedder, tmp_path):
    (tmp_path / "body.json").write_text('{"messages": []}')
    code, _, stderr = run_in_process(embedder.path, "--request", tmp_path / "body.json")
    assert code == 2
    assert 'needs "input"' in stderr

import argparse
import os
from pathlib import Path
from unittest import mock

import pytest

from vllm_safe_sampler import flags, settings


def apply(*argv):
    parser = argparse.ArgumentParser()
    flags.add_to(parser)
    with mock.patch.dict(os.environ, {settings.NO_GPU: "0"}):
        vllm_args = flags.apply(*parser.parse_known_args(argv))
        return vllm_args, settings.policy(), settings.no_gpu()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_our_keys_leave_the_config_file_and_flags_win(tmp_path, encoding):
    config = tmp_path / "my config.yml"
    config.write_text("Safe-Sampler-Policy: off\r\nno_gpu: yes\r\nport: 1\r\n", encoding)
    (model, option, rest), *ours = apply("model", f"--config={config}")
    assert (model, option, Path(rest).read_text()) == ("model", "--config", "port: 1\n")
    assert ours == ["off", True]
    assert apply("--config", str(config), "--safe_sampler_policy", "STRICT")[1] == "strict"


@pytest.mark.parametrize("text", ["a: [", "just words", "no-gpu: perhaps"])
def test_a_bad_config_file_is_named(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"cannot read .*c\.yaml|NO_GPU must be 1 or 0"):
        apply("--config", str(tmp_path / "c.yaml"))

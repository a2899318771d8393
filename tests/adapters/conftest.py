import importlib
import json
import os
import sys
from functools import cache, partial

import pytest

from engine.cli import main
from tests.tiny import PUBLISHED, save_tiny_model


@pytest.fixture
def warmloop(capsys):
    """Runs a command in this process and returns its output. A refusal is a `SystemExit` with the message.

    An export skips its comparison, which goes to standard error. The tests of that call `main` themselves.
    """

    def run(*words):
        capsys.readouterr()
        main([str(word) for word in words] + ["--no-compare"] * (words[0] == "export"))
        return capsys.readouterr().out.strip()

    return run


def _save_tied_with_its_own_head(folder):
    """The config says that the embeddings are tied, but the files hold another output layer."""
    config = save_tiny_model(folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    return folder


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """`base_of(family)` is the folder of a tiny model, in its published layout."""
    savers = PUBLISHED | {
        "llama": save_tiny_model,
        "llama_tied": partial(save_tiny_model, tie_word_embeddings=True),
        "llama_own_head": _save_tied_with_its_own_head,
        # Where gate and up together are as wide as the model, the cookbook takes their matrix to be transposed.
        "qwen3_5_moe": partial(PUBLISHED["qwen3_5_moe"], moe_intermediate_size=24),
        "qwen4_moe": partial(PUBLISHED["qwen4_moe"], moe_intermediate_size=24),
        # Unquantized, so that the oracles need no kernels.
        "gpt_oss": partial(save_tiny_model, model_type="gpt_oss", num_local_experts=4, num_experts_per_tok=2),
    }
    return cache(lambda family: savers[family](tmp_path_factory.mktemp("bases") / family))


@pytest.fixture
def cookbook(monkeypatch):
    """`tinker_cookbook.weights`, from where `.ci/install-sdks` put it."""
    if "TEST_SDKS" not in os.environ:
        pytest.skip("run .ci/install-sdks FOLDER and set TEST_SDKS")
    folders = [
        os.path.join(os.environ["TEST_SDKS"], name) for name in ("cookbook", "cookbook-dependencies/site-packages")
    ]
    monkeypatch.setattr(sys, "path", sys.path + folders)
    return importlib.import_module("tinker_cookbook.weights")

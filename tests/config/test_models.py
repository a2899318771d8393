import pytest

from engine.config.models import model_configs
from engine.records.errors import StartupError
from tests.config.test_config import configured

FILE = """
base_model = "lab/student"
alias = ["small"]
revision = "abc"
max_lora_rank = 16
quantize = "fp8"

[[extra_model]]
base-model = "lab/teacher"
served_model_name = "teacher"
alias = "judge"
devices = [1]
memory_fraction = 0.8
sampler = "vllm"
quantize = "none"

[[extra_model]]
base_model = "~/third"
"""


def configs_of(folder, text, *flags):
    (folder / "warmloop.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return model_configs(configured("--config", folder / "warmloop.toml", *flags))


def test_an_extra_model_has_the_servers_settings_but_its_own_identity(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMLOOP_FINGERPRINT", "of the first")
    monkeypatch.setenv("WARMLOOP_ALIAS", "small")
    monkeypatch.setenv("WARMLOOP_SAMPLER", "builtin")
    first, teacher, third = configs_of(tmp_path, FILE, "--max-lora-rank", 8)
    assert (first.alias, first.revision, first.fingerprint) == (["small"], "abc", "of the first")
    assert (teacher.base_model, teacher.served_model_name, teacher.alias) == ("lab/teacher", "teacher", ["judge"])
    assert (teacher.devices, teacher.memory_fraction, teacher.sampler, teacher.quantize) == ([1], 0.8, "vllm", None)
    assert (third.alias, third.revision, third.fingerprint, third.devices, third.quantize) == (
        [],
        None,
        None,
        [],
        "fp8",
    )
    assert teacher.max_lora_rank == third.max_lora_rank == 8
    assert "max_sequence_length" not in third.model_fields_set  # or it would cut the model's own context


@pytest.mark.parametrize("typed", ["a/b,c", " a/b , c, ", '"a/b,c"', '"a/b", "c"', '["a/b", "c"]', "['a/b','c']"])
def test_a_variable_lists_models_as_repeated_flags_do(typed, monkeypatch):
    repeated = configured("--extra-model", "a/b", "--extra-model", "c").extra_model
    monkeypatch.setenv("WARMLOOP_EXTRA_MODEL", typed)
    assert configured().extra_model == repeated == ["a/b", "c"]


def test_a_folder_with_a_comma_is_one_model(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    assert configured("--extra-model", folder).extra_model == [str(folder)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base_model = "a"\nextra_model = ["a"]', "2 models are named 'a'"),
        ('alias = ["b"]\nextra_model = ["b"]', "2 models are named 'b'"),
        ('[extra_model]\nbase_model = "b"', r"write \[\[extra_model\]\]"),
        ("[[extra_model]]\ndevices = [1]", "names no model"),
        ('[[extra_model]]\nbase_model = "b"\nport = 1', "sets port, which is the whole server's"),
        ('[[extra_model]]\nbase_model = "b"\nmemory_fracton = 1', "did you mean memory_fraction"),
        ('[[extra_model]]\nbase_model = "b"\nmemory_fraction = 2', "memory_fraction of the extra model 'b' is 2"),
        ('[[extra_model]]\nbase_model = "b"\nbase-model = "c"', "twice"),
        ('devices = "first"', "devices in the config file is 'first'"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(StartupError, match=message):
        configs_of(tmp_path, text)

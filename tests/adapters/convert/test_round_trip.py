"""Train, export, load elsewhere and import again, on a running server. Every stop gives the trainer's logprobs."""

import os
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx
import pyrage
import pytest
import tinker
import torch

from engine.cli import main
from tests.adapters.exports import files_in, gaps_in
from tests.adapters.oracle import CLOSE, TOKENS, logprobs_of, peft_logprobs, published, save_peft_adapter
from tests.server import Server
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

DATA = [tinker.Datum(tinker.ModelInput.from_ints(TOKENS[:-1]), {"target_tokens": TOKENS[1:], "weights": [1.0] * 8})]
GROUPS = ("attn", "mlp", "unembed")
TRIPS = {
    "llama_tied": ["attn mlp unembed", "attn", "unembed"],
    "qwen3_5_moe": ["attn mlp unembed", "mlp"],
    "gpt_oss": ["attn mlp unembed"],
}
on_tied_llama = pytest.mark.parametrize("server", ["llama_tied"], indirect=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, base_of):
    """Started as they are needed. Clients know each model by an alias."""
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("servers")
        yield cache(lambda name: stack.enter_context(Server(folder / name, base_of(name), "--served-model-name", "m")))


@pytest.fixture
def server(servers, request):
    return servers(request.param)


@pytest.fixture
def place(server):
    return "--data-dir", server.data_dir, "--base-model", server.model, "--served-model-name", "m"


def step(trainer, learning_rate=1e-3):
    """Returns the logprobs after it."""
    trainer.forward_backward(DATA, "cross_entropy")
    trainer.optim_step(tinker.AdamParams(learning_rate=learning_rate))
    return trainer.forward(DATA, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_torch()


def sampled_logprobs(service, path):
    sampler = service.create_sampling_client(model_path=path).result()
    return torch.tensor(sampler.compute_logprobs(tinker.ModelInput.from_ints(TOKENS)).result()[1:])


@pytest.fixture
def trained(service, request):
    """A trainer and its logprobs, which are not the base model's."""
    flags = {f"train_{group}": group in request.param.split() for group in GROUPS}
    trainer = service.create_lora_training_client("m", rank=4, seed=0, **flags).result()
    before, after = step(trainer), step(trainer)
    assert (after - before).abs().max() > 1e-2
    return trainer, after


every_trip = pytest.mark.parametrize(
    ("server", "trained"), [(family, groups) for family in TRIPS for groups in TRIPS[family]], indirect=True
)


@every_trip
def test_exports_and_their_imports_give_the_trainers_logprobs(warmloop, server, service, trained, place, tmp_path):
    trainer, expected = trained
    path = trainer.save_state("trained").result().path

    adapter = warmloop("export", path, tmp_path / "adapter", *place)
    merged = warmloop("export", path, tmp_path / "merged", "--merge", *place)
    imported = warmloop("import", adapter, *place)

    assert sorted(os.listdir(adapter)) == ["adapter_config.json", "adapter_model.safetensors"]
    torch.testing.assert_close(peft_logprobs(server.model, adapter), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)
    torch.testing.assert_close(sampled_logprobs(service, imported), expected, **CLOSE)
    original, again = (
        server.http.post("/api/v1/weights_info", json={"tinker_path": each}) for each in (path, imported)
    )
    assert original.raise_for_status().json() == again.json()

    rest = tinker.RestClient(base_url=server.url, api_key=server.key)
    external = trainer.save_weights_external("out").result().path
    for name, url in rest.get_external_weights_urls(external).result().urls.items():
        assert server.http.get(url).content == (tmp_path / "adapter" / name).read_bytes()


@every_trip
def test_the_cookbook_downloads_and_builds(warmloop, server, service, trained, place, cookbook, tmp_path, request):
    (trainer, expected), case = trained, request.node.callspec.params
    save = trainer.save_weights_for_sampler if "attn" in case["trained"] else trainer.save_state
    base, merged, adapter = server.model, str(tmp_path / "merged"), str(tmp_path / "adapter")
    path = save("done").result().path

    got = cookbook.download(tinker_path=path, output_dir=tmp_path / "got", base_url=server.url)
    cookbook.build_lora_adapter(base_model=base, adapter_path=got, output_path=adapter)
    if case["server"] == "llama_tied" and "unembed" in case["trained"]:
        # On the tied model, the builder could only add the output layer's change to the input embeddings too.
        with pytest.raises(Exception, match=r"lm_head\.weight' which does not exist"):
            cookbook.build_hf_model(base_model=base, adapter_path=got, output_path=merged)
        untied = warmloop("export", path, tmp_path / "out", "--tinker", *place) + "/base"
        cookbook.build_hf_model(base_model=untied, adapter_path=got, output_path=merged)
    else:
        cookbook.build_hf_model(base_model=base, adapter_path=got, output_path=merged)

    torch.testing.assert_close(sampled_logprobs(service, warmloop("import", adapter, *place)), expected, **CLOSE)
    torch.testing.assert_close(logprobs_of(published(merged)), expected, **CLOSE)
    if case["server"] == "llama_tied" or case["trained"] == "attn":
        torch.testing.assert_close(peft_logprobs(base, adapter), expected, **CLOSE)


@pytest.mark.parametrize(
    ("server", "trained"), [("llama_tied", "attn mlp unembed"), ("qwen3_5_moe", "attn mlp unembed")], indirect=True
)
def test_an_export_from_another_machine_has_the_same_files(warmloop, server, trained, place, tmp_path, capsys):
    path = trained[0].save_state("far away").result().path
    copy = shutil.copytree(server.model, tmp_path / "copy")
    remote = "--url", server.url, "--api-key", server.key

    for form in ([], ["--merge"], ["--tinker"]):
        here, there = (tmp_path / f"{side}{form}" for side in ("here", "there"))
        warmloop("export", path, here, *form, *place)
        main(["export", path, str(there), *form, *remote, "--base-model", str(copy)])

        printed = capsys.readouterr()
        assert files_in(there) == files_in(here)
        assert printed.out == f"{there}\n"
        assert "Downloading" in printed.err
        mean, largest, base_mean = gaps_in(printed.err)
        assert mean <= largest < 1e-4 < 1e-2 < base_mean

    # An adapter needs no base model on this machine, and a merge needs the right one.
    assert files_in(Path(warmloop("export", path, tmp_path / "alone", *remote))) == files_in(tmp_path / "here[]")
    other = save_tiny_model(tmp_path / "other", initializer_range=0.2)
    for words, cause in [
        ((path, "--merge"), "or a copy of it, as --base-model"),
        ((path, "--merge", "--base-model", other, "--served-model-name", "m"), "trained on other weights"),
        ((path + "?x",), "404"),
        (("tinker://a/b",), "not a checkpoint's path"),
        ((path, "--data-dir", tmp_path), "cannot go with --url"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            warmloop("export", words[0], tmp_path / "refused", *words[1:], *remote)
    assert not [each for each in tmp_path.iterdir() if each.name.startswith((".", "refused"))]


@on_tied_llama
def test_a_download_with_a_flipped_bit_is_not_exported(warmloop, server, service, tmp_path, monkeypatch):
    path = service.create_lora_training_client("m", rank=2).result().save_state("flipped").result().path
    iter_bytes = httpx.Response.iter_bytes

    def with_a_flipped_bit(reply):
        content = bytearray().join(iter_bytes(reply))
        content[-2] ^= reply.url.path.endswith(".safetensors")
        yield bytes(content)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="damaged on the way"):
        patch.setattr(httpx.Response, "iter_bytes", with_a_flipped_bit)
        warmloop("export", path, tmp_path / "out", "--url", server.url)
    assert not any(tmp_path.iterdir())


@on_tied_llama
def test_neither_an_encrypted_checkpoint_nor_an_optimizer_leaves_by_export(warmloop, server, service, tmp_path):
    trainer = service.create_lora_training_client("m", rank=2).result()
    recipient = str(pyrage.x25519.Identity.generate().to_public())
    sealed = trainer.save_weights_external("sealed", age_encryption_recipients=[recipient]).result().path
    state = trainer.save_state("state").result().path

    def fetch(path, file):
        run, checkpoint = path.removeprefix("tinker://").split("/", 1)
        return server.http.get(f"/api/v1/training_runs/{run}/checkpoints/{checkpoint}/export/{file}").status_code

    with pytest.raises(SystemExit, match="only encrypted"):
        warmloop("export", sealed, tmp_path / "out", "--url", server.url)
    assert fetch(sealed, "adapter_model.safetensors") == 400
    assert (fetch(state, "adapter_model.safetensors"), fetch(state, "optimizer.safetensors")) == (200, 404)


@on_tied_llama
def test_an_import_samples_and_trains_on_from_where_peft_left_it(warmloop, server, service, place, tmp_path):
    options = {"target_modules": ["v_proj", "lm_head"], "rank_pattern": {"lm_head": 2}, "use_rslora": True}
    expected = save_peft_adapter(server.model, tmp_path, **options)

    path = warmloop("import", tmp_path, *place)

    torch.testing.assert_close(sampled_logprobs(service, path), expected, **CLOSE)
    trainer = service.create_training_client_from_state(path).result()
    torch.testing.assert_close(step(trainer, learning_rate=0), expected, **CLOSE)
    assert step(trainer).sum() > expected.sum() + 0.1


@pytest.mark.parametrize("server", ["llama_tied", "llama_own_head", "qwen3_5_moe"], indirect=True)
def test_a_full_fine_tune_exports_as_a_model(warmloop, server, service, place, tmp_path, capsys):
    trainer = service.create_lora_training_client("m", rank=0).result()
    expected = step(trainer)
    path = trainer.save_state("whole").result().path

    folder = warmloop("export", path, tmp_path / "model", *place)
    main(["export", path, str(tmp_path / "remote"), "--url", server.url, "--base-model", server.model])

    _, largest, base_mean = gaps_in(capsys.readouterr().err)
    assert largest < 1e-4 < 1e-2 < base_mean
    assert files_in(tmp_path / "remote") == files_in(Path(folder))
    torch.testing.assert_close(logprobs_of(published(folder)), expected, **CLOSE)

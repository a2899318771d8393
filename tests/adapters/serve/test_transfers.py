"""Uploads and encrypted downloads, on a server with two users and a small quota."""

import threading

import httpx
import pyrage
import pytest
import tinker
import torch

from engine.adapters.serve.encryption import encrypted
from engine.store import Store
from tests.adapters.oracle import CLOSE, TOKENS, save_peft_adapter
from tests.server import Server

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:.*is experimental")

QUOTA_BYTES = 1_000_000
USERS = ("ada", "bob", "eve")
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("transfers")
    (folder / "keys.toml").write_text("".join(f'[users.{user}]\nkey = "tml-secret-{user}"\n' for user in USERS))
    flags = "--api-keys-file", folder / "keys.toml", "--max-disk-gb", QUOTA_BYTES / 1e9
    with Server(folder, tiny_model, *flags, key="tml-secret-ada") as server:
        yield server


def rest(server, user="ada"):
    return tinker.RestClient(base_url=server.url, api_key=f"tml-secret-{user}")


def start(server, user="ada", **options):
    config = tinker.types.LoraConfig(**{"rank": 4} | options)
    return rest(server, user).external_weights_upload_start(server.model, config).result()


def sampled_logprobs(service, path):
    sampler = service.create_sampling_client(model_path=path).result()
    return torch.tensor(sampler.compute_logprobs(tinker.ModelInput.from_ints(TOKENS)).result()[1:])


@slow
def test_the_sdk_uploads_an_adapter_that_outlives_a_crash_and_is_its_owners_alone(server, tmp_path):
    expected, upload = save_peft_adapter(server.model, tmp_path), start(server)
    with pytest.raises(tinker.BadRequestError, match=r"adapter_config.json has not been uploaded"):
        rest(server).external_weights_upload_finish(upload.upload_id).result()
    for name, url in upload.urls.items():
        url.upload(tmp_path / name)
    server.restart()

    with pytest.raises(tinker.NotFoundError, match="you have no upload"):
        rest(server, "bob").external_weights_upload_finish(upload.upload_id).result()
    at_once = [rest(server).external_weights_upload_finish(upload.upload_id) for _ in range(2)]
    [path] = {each.result().tinker_path for each in at_once}

    assert "/external_weights/" in path
    with server.client() as service:
        torch.testing.assert_close(sampled_logprobs(service, path), expected, **CLOSE)
        assert service.create_training_client_from_state(path).result().get_info().lora_rank == 4
    assert "is finished" in httpx.put(upload.urls[WEIGHTS].url, content=b"late").text
    assert not (server.data_dir / "uploads" / upload.upload_id).exists()


@slow
def test_the_command_uploads_with_only_a_url_and_a_key(warmloop, server, tmp_path):
    expected = save_peft_adapter(server.model, tmp_path, lora_alpha=5)

    path = warmloop("import", tmp_path, "--url", server.url, "--api-key", "tml-secret-bob")

    with server.client("tml-secret-bob") as service:
        torch.testing.assert_close(sampled_logprobs(service, path), expected, **CLOSE)
    with pytest.raises(SystemExit, match="--user cannot go with --url"):
        warmloop("import", tmp_path, "--url", server.url, "--user", "ada")


@slow
def test_an_upload_may_fill_the_quota_and_a_refused_one_gives_it_back(server):
    upload = start(server, "eve")
    config, weights = (upload.urls[name].url for name in ("adapter_config.json", WEIGHTS))
    assert httpx.put(config, content=b"{}").is_success
    assert "--max-disk-gb" in httpx.put(weights, content=bytes(QUOTA_BYTES - 1)).text
    for _ in range(2):  # a resend replaces the file
        assert httpx.put(weights, content=bytes(QUOTA_BYTES - 2)).is_success
    with pytest.raises(tinker.BadRequestError, match="--max-disk-gb"):
        start(server, "eve")
    assert start(server, "bob").urls

    with pytest.raises(tinker.BadRequestError, match=f"{WEIGHTS} cannot be read"):
        rest(server, "eve").external_weights_upload_finish(upload.upload_id).result()
    assert httpx.put(start(server, "eve").urls[WEIGHTS].url, content=bytes(QUOTA_BYTES)).is_success


@slow
def test_a_wrong_start_or_link_is_refused(server):
    for rank, cause in ((0, "only LoRA adapters"), (129, "--max-lora-rank")):
        with pytest.raises(tinker.BadRequestError, match=cause):
            start(server, rank=rank)
    url = start(server, rank=128).urls[WEIGHTS].url
    for changed in (url.replace("user=ada", "user=bob"), url.replace(WEIGHTS, "other")):
        assert httpx.put(changed, content=b"x").status_code == 403
    assert "content-length is missing" in httpx.put(url, content=iter([b"of unknown size"])).text


@pytest.mark.anyio
async def test_an_upload_that_is_left_expires_with_its_files(tmp_path):
    with Store.open(tmp_path) as store:
        left, live = [await store.uploads.start("ada", "m", None, None, expires_at) for expires_at in (0, 1e12)]
        for upload in (left, live):
            store.uploads.folder(upload).mkdir(parents=True)
            store.uploads.count(upload, 5)
        await store.uploads.delete_expired()
        assert store.folders.used_bytes("ada") == 5
        assert list((tmp_path / "uploads").iterdir()) == [store.uploads.folder(live)]


@slow
def test_an_encrypted_export_reaches_its_recipients_and_nobody_else(server, service):
    identities = [pyrage.x25519.Identity.generate() for _ in range(10)]
    keys = [f"{identity.to_public()}\n" for identity in identities]
    trainer = service.create_lora_training_client(server.model, rank=2).result()
    plain = trainer.save_weights_external("plain").result().path
    sealed = trainer.save_weights_external("sealed", age_encryption_recipients=keys).result().path
    copied = server.http.post("/api/v1/copy_weights", json={"source_path": sealed}).json()["tinker_path"]
    rest(server).publish_checkpoint_from_tinker_path(copied).result()

    urls = rest(server, "bob").get_external_weights_urls(copied).result().urls
    for name, url in rest(server).get_external_weights_urls(plain).result().urls.items():
        content = httpx.get(urls.pop(f"{name}.age")).content
        assert (
            pyrage.decrypt(content, identities[:1]) == pyrage.decrypt(content, identities[9:]) == httpx.get(url).content
        )
    assert not urls
    with server.client("tml-secret-bob") as bob, pytest.raises(tinker.BadRequestError, match="is encrypted"):
        bob.create_training_client_from_state(copied).result()
    for wrong in ([str(identities[0])], keys + keys[:1], []):
        with pytest.raises(tinker.RequestFailedError, match="age_encryption_recipients") as refusal:
            trainer.save_weights_external("wrong", age_encryption_recipients=wrong).result()
        assert "AGE-SECRET-KEY" not in str(refusal.value)


def test_encryption_streams_and_ends_when_its_reader_does():
    identity, blocks = pyrage.x25519.Identity.generate(), [bytes([index]) * 700_001 for index in range(5)]
    recipients, threads = [str(identity.to_public())], threading.active_count()
    assert pyrage.decrypt(b"".join(encrypted(iter(blocks), recipients)), [identity]) == b"".join(blocks)

    endless = encrypted(iter(lambda: blocks[0], None), recipients)
    next(endless)
    endless.close()
    assert threading.active_count() <= threads

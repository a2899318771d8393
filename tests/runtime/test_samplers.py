"""One contract for both samplers, with PEFT and the trainer as oracles. vLLM's own cases follow, to share its start."""

import asyncio
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace
from peft import PeftModel
from structlog.testing import capture_logs
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.adapters.serve.family import Family
from engine.records.errors import ServerError, StaleEpochError, StartupError, UserError, WarmloopError, WorkerLostError
from engine.records.images import AcceptedImage, Images, ImageSpan
from engine.records.sampling import PromptScoring
from engine.records.training import AdamParams, Attach, Batch, Detach, ForwardBackward, OptimStep, Publish, Save
from engine.records.weights import ADAPTER_WEIGHTS, AdapterSpec, Version, versions_folder
from engine.records.wire import Inspect
from engine.runtime.interface import Link, Runtime
from engine.runtime.vllm.client import VllmClient
from engine.runtime.vllm.links import WritingLink
from engine.runtime.vllm.probe import check_adapters_apply
from engine.runtime.vllm.registry import Registry
from tests.runtime.rig import (
    SMALL_VLLM,
    family,
    listening_beyond_loopback,
    living,
    needs_vllm,
    placement_for,
    registered_adapters,
    started,
    url_of,
    vllm_servers,
)
from tests.server import wait_until
from tests.tiny import EOS, save_tiny_model
from tests.worker.harness import all_logprobs, completion_logprobs, sample, train

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PROMPT = [5, 77, 130, 9, 200, 41, 18]
GREEDY = {"temperature": 0}
TOLERANCE = 2e-4

_names = itertools.count()


@dataclass
class Rig:
    model: Path
    folder: Path
    runtime: Runtime
    trainer: Link

    async def do(self, *commands):
        return [await pending.result() for pending in [self.trainer.send(command) for command in commands]][-1]

    async def tenant(self, rank=4, learning_rate=1e-2, **modules):
        name = f"tenant-{next(_names)}"
        spec = AdapterSpec(rank, next(_names), **modules)
        await self.do(Attach(name, spec))
        await self.step(name, learning_rate)
        return name, spec

    async def step(self, tenant, learning_rate=1e-2):
        await self.do(train(tenant, [9, 14], seed=next(_names)), OptimStep(tenant, AdamParams(learning_rate, eps=1e-6)))

    async def publish(self, tenant, spec):
        name = f"version-{next(_names)}"
        version = Version(name, spec, str(self.folder / "versions" / versions_folder(tenant) / name))
        await self.do(Publish(tenant, version))
        return version

    async def checkpoint(self, tenant, spec):
        name = f"checkpoint-{next(_names)}"
        stored = await self.do(Save(tenant, str(self.folder / name), "weights"))
        return Version(name, spec, stored.folder, stored.checksum)

    async def oracle(self, tenant=None, spec=None):
        folder = tenant and (await self.checkpoint(tenant, spec)).folder
        model = AutoModelForCausalLM.from_pretrained(folder if spec and not spec.rank else self.model)
        return (PeftModel.from_pretrained(model, folder) if spec and spec.rank else model).eval().requires_grad_(False)

    async def sample(self, version, prompt=PROMPT, **options):
        return await self.runtime.sampler.send(sample(version, prompt, **options)).result()

    async def greedy(self, version, **options):
        return (await self.sample(version, params=GREEDY, **options)).completions[0]

    async def begin_long_sample(self):
        begun, command = anyio.Event(), sample(None, PROMPT, max_tokens=1000, num_samples=8, stream=True)
        pending = self.runtime.sampler.send(command, lambda _: begun.set())
        with anyio.fail_after(60):
            await begun.wait()
        return pending

    async def usage(self):
        return await self.runtime.sampler.send(Inspect()).result()

    async def detach(self, tenant):
        for link in (self.trainer, self.runtime.sampler):
            await link.send(Detach(tenant)).result()

    @property
    def registered(self):
        (server,) = vllm_servers(self.runtime.worker_pids)
        return registered_adapters(server)


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
async def builtin(tied_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("builtin")
    async with placement_for(tied_model, folder) as placement, started(placement) as runtime:
        yield Rig(tied_model, folder, runtime, *await runtime.start_trainer())


@pytest.fixture(scope="module")
async def vllm(tied_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    async with placement_for(tied_model, folder, **SMALL_VLLM) as placement, started(placement) as runtime:
        yield Rig(tied_model, folder, runtime, *await runtime.start_trainer())


@pytest.fixture(params=["builtin", pytest.param("vllm", marks=needs_vllm)])
def rig(request, anyio_backend):
    return request.getfixturevalue(request.param)


def assert_agrees(oracle, completions, prompt=PROMPT):
    for completion in completions:
        expected = completion_logprobs(oracle, prompt, completion)
        np.testing.assert_allclose(completion.logprobs, expected, atol=TOLERANCE)


def assert_same(found, expected):
    assert found.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=TOLERANCE)


def tokens_of(samples):
    return [tuple(completion.tokens) for completion in samples.completions]


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 0.6, "top_k": 5, "top_p": 0.8}, {"min_p": 0.2, "presence_penalty": 1.5}, {"temperature": 3}],
)
async def test_logprobs_are_the_models_own_whatever_shapes_the_draw(rig, params):
    samples = await rig.sample(None, num_samples=3, params=params)
    assert [(len(each.tokens), each.stop_reason) for each in samples.completions] == [(8, "length")] * 3
    assert_agrees(await rig.oracle(), samples.completions)


@pytest.mark.parametrize(
    "shape",
    [{"rank": 16}, {"rank": 3, "train_unembed": False}, {"train_attn": False, "train_mlp": False}, {"rank": 0}],
    ids=["all-modules", "no-unembed", "tied-unembed-alone", "full"],
)
async def test_a_version_and_its_checkpoint_agree_with_the_trainer_and_with_peft(rig, shape):
    tenant, spec = await rig.tenant(**shape)
    for version in (await rig.publish(tenant, spec), await rig.checkpoint(tenant, spec)):
        (completion,) = (await rig.sample(version, tenant=tenant)).completions
        assert_agrees(await rig.oracle(tenant, spec), [completion])
        assert np.abs(completion.logprobs - completion_logprobs(await rig.oracle(), PROMPT, completion)).max() > 0.01

    tokens = np.array([*PROMPT, *completion.tokens], np.int32)
    weights = {"weights": np.ones((len(tokens) - 1, 1), np.float32)}
    batch = Batch(np.array([len(tokens) - 1], np.int32), np.zeros(1, np.int32), tokens[:-1], tokens[1:, None], weights)
    trained = await rig.do(ForwardBackward(tenant, batch, "cross_entropy", {}, forward_only=True))
    np.testing.assert_allclose(completion.logprobs, trained.logprobs[len(PROMPT) - 1 :, 0], atol=TOLERANCE)
    await rig.detach(tenant)


@pytest.mark.parametrize("params", [GREEDY, {"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-4}])
async def test_greedy_samples_all_take_the_likeliest_token(rig, params):
    samples = await rig.sample(None, num_samples=2, params=params)
    first, second = tokens_of(samples)
    best = all_logprobs(await rig.oracle(), [*PROMPT, *first[:-1]])[len(PROMPT) - 1 :].argmax(-1)
    assert first == second == tuple(best.tolist())


async def test_penalties_masks_and_grammars_are_honoured(rig):
    async def drawn(**params):
        [tokens] = tokens_of(await rig.sample(None, params={"temperature": 0.0} | params))
        return tokens

    assert await drawn(repetition_penalty=0.01) != await drawn()
    assert set(await drawn(logit_bias=((7, 100),))) == set(await drawn(allowed_tokens=(7,))) == {7}
    assert len(await drawn(min_tokens=3, stop_tokens=(7,), logit_bias=((7, 100),))) == 4
    assert await drawn(grammar="start: <[7]> <[9]>", stop_tokens=(9,)) == (7, 9)


async def test_seeded_samples_repeat_and_share_nothing_with_the_next_seed(rig):
    first, again, *others = [tokens_of(await rig.sample(None, num_samples=4, seed=seed)) for seed in (-1, -1, 0, 1)]
    assert first == again
    assert len({*first, *others[0], *others[1]}) == 12


async def test_a_sample_ends_with_the_token_that_stops_it(rig):
    ascii_only = (await rig.sample(None, max_tokens=40)).completions[0].tokens.tolist()
    tokenizer = AutoTokenizer.from_pretrained(rig.model)
    end = next(end for end in range(3, 40) if tokenizer.decode(ascii_only[end - 2 : end]).isascii())
    stop_string, stop_token = tokenizer.decode(ascii_only[end - 2 : end]), ascii_only[5]
    for params, length in [
        ({"stop_strings": (*(f"never {n}" for n in range(8)), stop_string)}, end),
        ({"stop_tokens": (stop_token,)}, ascii_only.index(stop_token) + 1),
    ]:
        (stopped,) = (await rig.sample(None, max_tokens=40, params=params)).completions
        assert (stopped.tokens.tolist(), stopped.stop_reason) == (ascii_only[:length], "stop")
        assert len(stopped.logprobs) == length


@pytest.mark.parametrize("params", [{"stop_at_eos": True}, {"stop_strings": ("<|end|>",)}])
async def test_the_end_of_text_stops_a_sample_as_a_token_and_as_a_string(rig, params):
    # The bias makes the end of text likely whatever the seed: this model alone draws it once in hundreds of tokens.
    likely = {"logit_bias": ((EOS, 4),)}
    free, stopped = [
        await rig.sample(None, num_samples=16, max_tokens=48, params=likely | each) for each in ({}, params)
    ]
    assert any(EOS in tokens[:-1] for tokens in tokens_of(free))
    expected = [tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens for tokens in tokens_of(free)]
    assert tokens_of(stopped) == expected


async def test_top_logprobs_are_the_likeliest_tokens_in_order(rig):
    (completion,) = (await rig.sample(None, top_logprobs=25)).completions
    best = all_logprobs(await rig.oracle(), [*PROMPT, *completion.tokens[:-1]])[len(PROMPT) - 1 :].topk(25)
    assert completion.top.tokens.tolist() == best.indices.tolist()
    np.testing.assert_allclose(completion.top.logprobs, best.values, atol=TOLERANCE)


async def test_prompt_logprobs_include_the_lm_head_adapter(rig):
    tenant, spec = await rig.tenant()
    scores = (await rig.sample(await rig.publish(tenant, spec), scoring=PromptScoring(top_k=3))).scores
    expected = all_logprobs(await rig.oracle(tenant, spec), PROMPT[:-1])
    np.testing.assert_allclose(scores.logprobs, expected[torch.arange(len(PROMPT) - 1), PROMPT[1:]], atol=TOLERANCE)
    np.testing.assert_allclose(scores.top.logprobs, expected.topk(3).values, atol=TOLERANCE)


@pytest.mark.parametrize("params", [{}, GREEDY])
async def test_a_stream_adds_up_to_the_result(rig, params):
    progress, command = [], sample(None, PROMPT, max_tokens=40, num_samples=3, top_logprobs=2, params=params)
    streamed = await rig.runtime.sampler.send(replace(command, stream=True), progress.append).result()
    whole = await rig.runtime.sampler.send(command).result()
    for index, expected in enumerate(whole.completions):
        assert_same(streamed.completions[index], expected)
        assert streamed.completions[index].top.tokens.tolist() == expected.top.tokens.tolist()
        gained = [each.gained for each in progress if each.index == index]
        assert np.concatenate([each.tokens for each in gained]).tolist() == expected.tokens.tolist()
        assert [each.stop_reason for each in gained] == [None] * (len(gained) - 1) + ["length"]


async def test_versions_in_one_batch_keep_their_own_weights_as_training_goes_on(rig):
    """More of them than vLLM batches or keeps registered, and with a prompt long enough for the prefix cache."""
    tenant, spec = await rig.tenant()
    prompt, versions, oracles = list(range(140)), [], []
    for _ in range(10):
        versions.append(await rig.publish(tenant, spec))
        oracles.append(await rig.oracle(tenant, spec))
        await rig.step(tenant)
    for _ in range(2):
        results = await asyncio.gather(*(rig.sample(version, prompt, max_tokens=3) for version in versions))
        for oracle, samples in zip(oracles, results, strict=True):
            assert_agrees(oracle, samples.completions, prompt)


async def test_the_base_model_takes_nothing_from_the_adapters_beside_it(rig):
    versions = [await rig.publish(*await rig.tenant()) for _ in range(3)]
    *_, beside = await asyncio.gather(*(rig.sample(version) for version in [*versions, None]))
    assert_agrees(await rig.oracle(), [*beside.completions, *(await rig.sample(None)).completions])


async def test_diverged_weights_fail_by_name_and_disturb_nobody(rig):
    healthy = await rig.publish(*await rig.tenant())
    diverged = await rig.publish(*await rig.tenant(learning_rate=1e30))  # finite weights, whose products are not
    alone = await rig.greedy(healthy, max_tokens=30)
    failure, beside = await asyncio.gather(
        rig.sample(diverged, list(range(200)), num_samples=8, max_tokens=30),
        rig.greedy(healthy, max_tokens=30),
        return_exceptions=True,
    )
    assert isinstance(failure, UserError) and "diverged" in str(failure)
    assert_same(beside, alone)
    # Enough to go through every page of the cache that the diverged run wrote to.
    before = await rig.usage()
    assert_agrees(await rig.oracle(), (await rig.sample(None, num_samples=128, max_tokens=2)).completions)
    assert (await rig.usage()).sampled_tokens == before.sampled_tokens + 256


async def test_a_version_that_is_gone_or_damaged_is_an_error_and_never_the_base_model(rig):
    tenant, spec = await rig.tenant()
    with pytest.raises(UserError, match="gone"):
        await rig.sample(Version("pruned", spec, str(rig.folder / "versions" / tenant / "pruned")))
    damaged = await rig.checkpoint(tenant, spec)
    with (Path(damaged.folder) / ADAPTER_WEIGHTS).open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    with pytest.raises(ServerError, match="damaged"):
        await rig.sample(damaged)


async def test_a_sample_for_another_epoch_is_refused(rig):
    with pytest.raises(StaleEpochError):
        await rig.sample(None, epoch=7)


async def test_cancelling_a_sample_frees_its_sequences(rig):
    pending = await rig.begin_long_sample()
    assert (await rig.usage()).sequences == 8
    pending.cancel()
    with pytest.raises(WarmloopError, match="cancelled"):
        await pending.result()
    assert (await rig.usage()).sequences == 0


async def test_a_detached_tenants_versions_leave_while_the_others_stay(rig):
    tenants = [await rig.tenant() for _ in range(2)]
    leaves, stays = versions = [await rig.publish(*tenant) for tenant in tenants]
    for version, (tenant, _) in zip(versions, tenants, strict=True):
        await rig.sample(version, tenant=tenant)
    await rig.detach(tenants[0][0])
    assert {leaves.id, stays.id} & set((await rig.usage()).versions) == {stays.id}


def names_of(version, registered):
    return [name for name in registered if name.startswith(f"{version.id}-")]


@needs_vllm
class TestVllm:
    async def test_an_adapter_with_a_tied_lm_head_is_sampled_by_vllm_itself(self, vllm):
        tenant, spec = await vllm.tenant()
        before = await vllm.usage()
        samples = await vllm.sample(await vllm.checkpoint(tenant, spec))
        assert (await vllm.usage()).sampled_tokens == before.sampled_tokens + 8
        assert_agrees(await vllm.oracle(tenant, spec), samples.completions)

    async def test_deleting_a_run_unregisters_its_versions_and_no_name_comes_back(self, vllm):
        tenant, spec = await vllm.tenant()
        version, other = await vllm.publish(tenant, spec), await vllm.publish(*await vllm.tenant())
        expected, _ = await vllm.greedy(version), await vllm.greedy(other)
        (name,) = names_of(version, vllm.registered)
        path = anyio.Path(vllm.registered[name])

        await vllm.detach(tenant)
        assert not names_of(version, vllm.registered) and not await path.exists()
        assert names_of(other, vllm.registered)

        assert_same(await vllm.greedy(version), expected)
        assert names_of(version, vllm.registered) not in ([], [name])

    async def test_only_the_newest_stay_registered_and_they_outlast_their_folders(self, vllm):
        tenant, spec = await vllm.tenant()
        versions = [await vllm.publish(tenant, spec) for _ in range(10)]
        expected, *_ = [await vllm.greedy(version, max_tokens=2) for version in versions]
        assert [len(names_of(version, vllm.registered)) for version in versions] == [0] * 2 + [1] * 8
        assert len(vllm.registered) == 8

        for version in versions[2:]:
            shutil.rmtree(version.folder)
        # Each load makes vLLM evict an adapter that is still registered, which it must then read again.
        for found in await asyncio.gather(*(vllm.greedy(version, max_tokens=2) for version in versions)):
            assert_same(found, expected)

    async def test_what_a_worker_sampled_instead_leaves_with_its_tenant(self, vllm):
        version = await vllm.checkpoint(*await vllm.tenant())
        await vllm.sample(version, tenant="scorer", scoring=PromptScoring())
        assert version.id in (await vllm.do(Inspect())).versions
        await vllm.runtime.sampler.send(Detach("scorer")).result()
        with anyio.fail_after(30):  # The result is the proxy's. At the worker, `Inspect` can overtake the `Detach`.
            while version.id in (await vllm.do(Inspect())).versions:
                await anyio.lowlevel.checkpoint()

    async def test_images_go_to_a_worker(self, vllm):
        """vLLM would take their stand-in tokens for text. This model has no tower, so only a worker refuses them."""
        images = Images((ImageSpan(0, AcceptedImage("hash", 1, 1)),), {"hash": b""})
        with pytest.raises(UserError, match="without its vision tower"):
            await vllm.sample(None, images=images)

    async def test_it_keeps_its_process_and_url_while_workers_come_and_go(self, vllm):
        runtime = vllm.runtime
        url, (*samplers, worker) = runtime.proxy_url, runtime.worker_pids
        version = await vllm.publish(*await vllm.tenant())
        await runtime.stop_trainer()
        assert not psutil.pid_exists(worker)

        await vllm.sample(version)
        assert list(runtime.worker_pids) == samplers
        scored = await asyncio.gather(*(vllm.sample(version, scoring=PromptScoring()) for _ in range(3)))
        assert all(each.scores for each in scored)
        pids = runtime.worker_pids

        vllm.trainer = WritingLink(runtime.sampler.worker)  # the one trainer that all three asked for
        await vllm.tenant()
        assert (runtime.proxy_url, runtime.worker_pids, list(pids[:-1])) == (url, pids, samplers)

    async def test_it_listens_on_loopback_alone(self, vllm):
        assert not listening_beyond_loopback(family(*vllm.runtime.worker_pids))

    async def test_no_route_is_open_without_its_key(self, vllm):
        (server,) = vllm_servers(vllm.runtime.worker_pids)
        async with httpx.AsyncClient(base_url=url_of(server), trust_env=False) as http:
            for route in ("/invocations", "/tokenize", "/v1/completions"):
                assert (await http.post(route, json={"model": "base", "prompt": "a"})).status_code == 401

    async def test_an_adapter_that_it_would_ignore_fails_the_check_at_start(self, vllm, tmp_path):
        (server,) = vllm_servers(vllm.runtime.worker_pids)
        client = VllmClient(url_of(server), server.environ()["VLLM_API_KEY"])
        misnaming = Family("llama", has_vision_tower=True, may_be_tied=True)
        with pytest.raises(StartupError, match="does not apply them"):
            await check_adapters_apply(client, Registry(client, misnaming, tmp_path, 1), tmp_path / "source")

    async def test_an_adapter_that_it_refuses_is_sampled_by_the_trainer_with_one_warning(self, vllm):
        tenant, spec = await vllm.tenant(rank=32)
        with capture_logs() as lines:
            for version in [await vllm.publish(tenant, spec) for _ in range(2)]:
                samples = await vllm.runtime.sampler.send(sample(version, PROMPT), user="ada").result()
        assert_agrees(await vllm.oracle(tenant, spec), samples.completions)
        (line,) = lines
        assert (line["log_level"], line["user"]) == ("warning", "ada")
        assert "rank 32" in line["cause"] and "train_unembed=False" in line["cause"]

    async def test_a_frozen_engine_is_told_from_a_busy_one(self, vllm):
        (server,) = vllm_servers(vllm.runtime.worker_pids)
        client = VllmClient(url_of(server), server.environ()["VLLM_API_KEY"])
        engine = next(process for process in family(server.pid) if "EngineCore" in process.name())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.complete, sample(None, PROMPT, max_tokens=1000), "base", "ada", None)
            with anyio.fail_after(60):
                while sum([await client.makes_progress() for _ in range(10)]) < 2:
                    pass
                engine.suspend()
                try:
                    while any([await client.makes_progress() for _ in range(10)]):
                        pass
                finally:
                    engine.resume()
            tasks.cancel_scope.cancel()

    async def test_the_death_of_its_engine_is_a_loss_and_leaves_no_process(self, vllm):
        """Last, because it ends the shared runtime."""
        processes, pending = family(*vllm.runtime.worker_pids), await vllm.begin_long_sample()
        next(process for process in processes if "EngineCore" in process.name()).kill()
        with pytest.raises(WorkerLostError):
            await pending.result()
        assert await vllm.runtime.lost()
        await vllm.runtime.release()
        wait_until(lambda: not living(processes))

"""The path that serves on a GPU, at each family's real widths: against float32 PEFT, and bit for bit."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrize

from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.weights import AdapterSpec
from engine.worker.batch.packed import Mode, PackedBatch, Segment
from engine.worker.kernels.rounding import to_mxfp4, to_nvfp4
from engine.worker.layers.experts import MixtureOfExperts
from engine.worker.layers.gemma4_layer import ExpertsBesideMlp
from engine.worker.memory.budget import Cost
from engine.worker.model.loading import random_model
from engine.worker.process.warm_up import warm_up
from engine.worker.sampling.draft_depth import PassCosts
from engine.worker.training import passes
from engine.worker.weights.transfers import HostCopy
from tests.tiny import add_mtp_head, config_for
from tests.worker import bits, mtp
from tests.worker.harness import (
    Rig,
    backpropagate,
    branching,
    completion_logprobs,
    gradient_error,
    needs_gpu,
    sample,
    train,
    with_tokens,
)
from tests.worker.memory import checks
from tests.worker.widths import WIDTHS

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs_gpu]

FP8 = {"quantize": "fp8", "kv_cache_dtype": "fp8"}
CASES = {name: (name, {}) for name in WIDTHS} | {
    f"{name}-fp8": (name, FP8) for name in ("qwen3", "qwen3_5_moe_text", "qwen4_moe_text")
}
CASES["gpt_oss-mxfp4"] = "gpt_oss", {"quantize": "mxfp4"}
CASES["qwen3_5_moe_text-nvfp4"] = "qwen3_5_moe_text", {"quantize": "nvfp4"}
CASES["gemma4_unified_text-fp8"] = "gemma4_unified_text", FP8
NEAR_TIE = 0.15  # of the spread of a token's routing scores


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES])
def rig(request, tmp_path_factory):
    (model_type, settings), folder = CASES[request.param], tmp_path_factory.mktemp("gpu")
    config = config_for(model_type, **WIDTHS[model_type])
    model = random_model(config, torch.device("cuda"), dtype=torch.bfloat16)
    if not config.tie_word_embeddings:  # the benchmark's large embeddings would hide what the layers get wrong
        model.get_input_embeddings().weight.data.normal_(std=0.5)
    if settings.get("quantize") == "mxfp4":  # as published, so that the oracle has the same weights
        for stack in (parameter for parameter in model.parameters() if parameter.dim() == 3):
            stack.data.copy_(to_mxfp4(stack.data.mT).dequantized().mT)
    if settings.get("quantize") == "nvfp4":  # so that rounding them again changes next to nothing
        for matrix in (each for name, each in model.named_parameters() if "_proj" in name and each.dim() > 1):
            matrix.data.copy_(to_nvfp4(matrix.data).dequantized())
    model.save_pretrained(folder / "model")
    del model
    settings = settings | {"numerics": "exact", "micro_batch_tokens": 2048, "memory_fraction": 0.15}
    rig = Rig(folder / "model", folder, device="cuda", **settings)
    warm_up(rig.worker)
    torch.cuda.set_per_process_memory_fraction(1.0)  # the oracle shares this process
    rig.tenants = [
        rig.tenant(rank, seed, learning_rate=1e-4, expert_layout="shared_outer", train_unembed=rank != 16)
        for seed, rank in enumerate((32, 7, 16, 48))
    ]
    yield rig
    del rig.worker
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def routed_like(rig, tenant, oracle):
    """Near a tie, rounding picks the expert, and either is right. The oracle takes ours, and says how near it was."""
    choices, shortfalls, topk = [], [0.0], torch.topk

    def recording(route, *arguments):
        chosen, shares = route(*arguments)
        choices.append(chosen)
        return chosen, shares

    def route_ours(_, __, inputs):
        tokens, weights = inputs["input_ids"][0], rig.worker.trainer.slots.get(tenant).frozen
        spans = np.array([len(tokens)]), np.array([0]), [Segment(0, len(tokens), weights)]
        rig.worker.model.native.forward(PackedBatch(Mode.SCORE, tokens, *spans))

    def ours(scores, k, dim, **_):
        if scores.shape[1] == 1:  # Nemotron-H first chooses among its groups of experts
            return topk(scores, k)
        chosen, logits = choices.pop(0), scores.detach().log() if scores.min() >= 0 else scores.detach()
        shortfall = topk(logits, k).values[:, -1] - logits.gather(1, chosen).amin(1)
        shortfalls.append(float((shortfall / logits.std(1)).max()))
        return scores.gather(1, chosen), chosen

    with pytest.MonkeyPatch.context() as patch, parametrize.cached():
        for block in (MixtureOfExperts, ExpertsBesideMlp):
            patch.setattr(block, "_route", lambda *arguments, route=block._route: recording(route, *arguments))
        patch.setattr(torch, "topk", ours)
        oracle.register_forward_pre_hook(route_ours, with_kwargs=True)
        yield shortfalls


def test_training_and_sampling_match_float32_peft(rig):
    (own, neighbour), is_fp8 = rig.tenants[:2], rig.worker.model.settings.quantize == "fp8"
    rig.do(OptimStep(own[0], AdamParams(learning_rate=0)))  # This clears any gradient that another test has left.
    data = [*branching(np.random.default_rng(0), prefix=128), np.arange(300), np.arange(1)]
    command = with_tokens(train(own[0], list(map(len, data))), data)
    request = sample(rig.publish(*own), 150, max_tokens=40, num_samples=3)
    company = [train(neighbour[0], [77]), sample(rig.publish(*neighbour), 9, max_tokens=30)]

    scored, sampled, *_ = rig.run(command, request, *company)

    oracle = rig.oracle(*own, device="cuda")
    with routed_like(rig, own[0], oracle) as shortfalls:
        logprob_error = np.abs(scored.logprobs - backpropagate(oracle, command).numpy()).mean()
        gaps = [each.logprobs - completion_logprobs(oracle, request.prompt, each) for each in sampled.completions]
    errors = logprob_error, np.abs(gaps).mean(), gradient_error(rig.gradients(own[0]), oracle), max(shortfalls)
    del oracle
    gc.collect()
    torch.cuda.empty_cache()
    print("logprobs {:.4f}, sampler {:.4f}, gradient {:.4f}, routing {:.4f}".format(*errors))
    np.testing.assert_array_less(errors, np.array([0.02, 0.02, 0.03, NEAR_TIE]) * (10 if is_fp8 else 1))


def test_a_nan_tenant_in_the_same_graph_changes_not_one_bit(rig):
    broken = "broken", AdapterSpec(8, 0, expert_layout="shared_outer")
    rig.do(Attach(*broken))
    rig.poison(broken[0])
    own, outcomes = rig.tenants[1], []
    rig.do(OptimStep(own[0], AdamParams(learning_rate=0)))
    for neighbour in (broken, rig.tenants[2]):
        theirs, scored = rig.run(train(neighbour[0], [45]), train(own[0], [100, 31]))
        _, sampled = rig.run(sample(rig.publish(*neighbour), 9), sample(rig.publish(*own), 50))
        stepped = rig.do(OptimStep(own[0], AdamParams(learning_rate=0)))
        outcomes.append((scored.logprobs, sampled.completions[0].logprobs, np.float32([stepped.grad_norm])))
        assert np.isnan(theirs.loss) == (neighbour is broken)
    assert np.isfinite(stepped.grad_norm)
    for found, expected in zip(*outcomes, strict=True):
        bits.same_bits(found, expected)


@pytest.mark.parametrize("seed", range(4))
def test_bits_depend_on_no_neighbour_and_no_cache(rig, seed):
    rng = np.random.default_rng(seed)
    own, *others = rig.tenants[seed:] + rig.tenants[:seed]

    def lengths():
        return np.exp(rng.uniform(0, np.log(3000), rng.integers(1, 6))).astype(int).tolist()

    def company():
        samples = [sample(rig.publish(*each), lengths()[0], num_samples=int(rng.integers(1, 90))) for each in others]
        return [*samples[:seed], *(train(name, lengths()) for name, _ in others)]

    prompt, num_samples = [(3, 1), (70, 5), (700, 9), (2500, 3)][seed]
    bits.check_sampled_trained_and_scored_agree(rig, own, prompt, 45, num_samples, company())
    bits.check_company_changes_nothing(rig, own, lengths(), company)
    bits.check_the_cache_changes_nothing(rig, own, prompt)
    bits.check_stable_reinforce(rig, own, others[0], prompt, 45)


def test_episodes_in_parts_keep_their_bits_and_match_float32_peft(rig):
    own, other = rig.tenants[:2]
    command = bits.check_episodes_in_parts(rig, own, [train(other[0], [77])], prompt=256, tail=700)
    oracle = rig.oracle(*own, device="cuda")
    with routed_like(rig, own[0], oracle):
        backpropagate(oracle, command)
    error = gradient_error(rig.gradients("twin"), oracle)
    del oracle
    gc.collect()
    torch.cuda.empty_cache()
    assert error < (0.3 if rig.worker.model.settings.quantize == "fp8" else 0.03)


def test_what_is_kept_in_spare_memory_changes_no_bit(rig, monkeypatch):
    """That is the recurrent layers' scans, and the transposes of FP8 weights."""
    (name, spec), worker, outcomes = rig.tenants[0], rig.worker, []
    saved = rig.save(name, "optimizer")
    is_fp8 = worker.model.settings.quantize == "fp8"
    for share in (0, 1e9):
        monkeypatch.setattr(passes, "_SPARE_SHARE", share)
        worker.trainer.free_memory()
        rig.do(Attach("twin", spec, saved))
        # Graphs keep neither, so one sequence is too long for them.
        logprobs = rig.do(train("twin", [2100, 33])).logprobs
        outcomes.append((logprobs, worker.trainer.slots.get("twin").gradient.cpu()))
        assert bool(worker.trainer.passes._transposes.device_bytes) == (share > 0 and is_fp8)
    for found, expected in zip(*outcomes, strict=True):
        bits.same_bits(found, expected)


def test_graphs_that_are_captured_on_demand_change_no_bit(rig, monkeypatch):
    checks.check_graphs_on_demand_change_nothing(rig, rig.tenants[0], 512, monkeypatch)


def test_an_offloaded_optimizer_state_changes_no_bit(rig, monkeypatch):
    checks.check_offloading_changes_nothing(rig, rig.tenants[1], monkeypatch)


@pytest.mark.parametrize("is_processed", [False, True])
def test_sequences_that_decode_beside_a_prefill_keep_their_bits_in_a_graph(rig, is_processed):
    """Alone, each decodes in the head's graph unless it has a logit processor. Together they all share one head."""
    options = [{}, {"top_k": 20, "top_p": 0.9}, {"temperature": 0.0}]
    if is_processed:
        options[2] = {"allowed_tokens": tuple(range(0, 256, 3)), "repetition_penalty": 1.3, "logit_bias": ((3, 2.0),)}
    versions = [rig.publish(*tenant) for tenant in rig.tenants]
    running = [
        sample(version, prompt, max_tokens=40, num_samples=count, params=own)
        for version, prompt, count, own in zip(versions, (31, 200, 7), (2, 30, 5), options, strict=False)
    ]
    batch = bits.check_sharing_a_pass_changes_nothing(rig, running, sample(versions[1], 150, num_samples=3))
    assert rig.worker.model.runs_as_graph(batch)


def test_a_next_turn_has_the_bits_of_a_cold_prefill_wherever_the_reply_stopped(rig):
    bits.check_later_turns_change_nothing(rig, rig.tenants[0], 300, range(46, 56))


def test_long_sequences_keep_their_bits_while_slabs_come_and_go_and_windows_move(rig):
    cache, plan, version = rig.worker.cache, rig.worker.plan, rig.publish(*rig.tenants[0])
    request, outcomes = sample(version, 3000, max_tokens=200, num_samples=2), []
    expected = rig.do(request, user="alone")
    # The ballast fills the slabs that there are, so the sequences get new ones, which they must then leave.
    ballast = cache.take(cache.pages.available + plan.slab_pages)
    rig.submit((request, outcomes.append))
    while not any(sequence.tokens for sequence in rig.worker.sampler.scheduler.admitted):
        rig.worker.step()
    grown = cache.device_bytes
    cache.pages.release(ballast)
    while cache.reclaim(Cost.NOTHING):
        pass
    assert cache.device_bytes <= grown - plan.slab_bytes
    rig.run()
    bits.same_bits(*([each.logprobs for each in samples.completions] for samples in (outcomes[0], expected)))


@pytest.mark.parametrize("quality", [0.0, 0.8, 1.0])
def test_drafts_are_verified_in_graphs_and_change_no_bit(rig, quality):
    first, second = (rig.publish(*tenant) for tenant in rig.tenants[:2])
    commands = [
        sample(first, 1000, max_tokens=70, num_samples=6),
        sample(second, 500, max_tokens=50, params={"temperature": 0.7, "top_p": 0.9}),
        sample(None, 9, max_tokens=90),
        sample(first, 30, max_tokens=20, params={"frequency_penalty": 0.5}),
    ]
    verified = bits.check_speculation_changes_nothing(rig, commands, quality)
    assert verified and all(map(rig.worker.model.runs_as_graph, verified))


def test_a_graph_leaves_nothing_behind_that_another_reads(rig):
    version = rig.publish(*rig.tenants[0])
    for rows in (400, 256, 140):
        rig.do(*(sample(version, [token % 256], max_tokens=2) for token in range(rows)))
        bits.check_sampled_trained_and_scored_agree(rig, rig.tenants[0], 5, 4, 2)


def test_decoding_has_the_same_bits_in_every_size_of_graph(rig):
    bits.check_every_size_of_batch_decodes_alike(rig, rig.publish(*rig.tenants[0]))


def test_cublas_agrees_with_triton_on_every_shape_so_that_no_product_is_slowed(rig):
    agrees = rig.worker.model.kernels.cublas_agrees
    assert (rig.worker.model.module.get_output_embeddings().weight.shape, "plain") in agrees
    assert [shape for shape, is_equal in agrees.items() if not is_equal] == []


def test_threads_that_copy_to_the_host_choose_the_workers_gpu_first(rig, monkeypatch):
    """Or they would open a context on GPU 0."""
    device, chosen, set_device = rig.worker.device, [], torch.cuda.set_device
    monkeypatch.setattr(torch.cuda, "set_device", lambda where: chosen.append(where) or set_device(where))
    values = torch.arange(1000, device=device.where)
    for fetch in (device.fetch_later(values), HostCopy(values).tensor):
        with ThreadPoolExecutor(1) as thread:
            assert torch.equal(thread.submit(fetch).result(), values.cpu())
    assert chosen == [device.where] * 2


def test_a_worker_in_this_process_has_the_expandable_segments_of_a_real_one():
    address = (_kept := torch.empty(1 << 22, device="cuda")).data_ptr()
    (segment,) = (each for each in torch.cuda.memory_snapshot() if 0 <= address - each["address"] < each["total_size"])
    assert segment["is_expandable"]


@pytest.fixture
def start_with_mtp_head(case, tmp_path, monkeypatch):
    """A function that starts a worker on the case's model, which has a head whose drafts always count as paying."""
    (model_type, settings), folder = CASES[case], tmp_path / "model"
    config = config_for(model_type, **WIDTHS[model_type])
    random_model(config, torch.device("cuda"), dtype=torch.bfloat16).save_pretrained(folder)
    add_mtp_head(folder)
    # Beside so small a model, the wait for each verification would rule drafts out.
    monkeypatch.setattr(PassCosts, "measured", lambda *_: PassCosts((1,), (1.0,)))
    # The cap would count the other workers and the oracle in this process too.
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda _: None)
    return partial(Rig, folder, tmp_path, device="cuda", memory_fraction=0.15, **settings)


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_moe_text"])
def test_the_mtp_head_in_bfloat16_drafts_what_transformers_layers_do(start_with_mtp_head, monkeypatch):
    # On a GPU that is too old for FP8, neither the head nor its output layer is rounded.
    monkeypatch.setattr("engine.worker.device.ADA", (99, 0))
    drafted, rig = mtp.record_drafts(monkeypatch), start_with_mtp_head()
    assert not rig.worker.device.has_fp8
    mtp.conversation(rig)
    assert mtp.share_of_expected_drafts(drafted, rig) > 0.9
    # A group with so long a prompt takes the graphs that read shared keys once.
    drafted.clear()
    rig.do(sample(None, 600, max_tokens=12, params=mtp.WARM, num_samples=6))
    assert mtp.share_of_expected_drafts(drafted, rig) > 0.9


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe_text-fp8", "qwen4_moe_text"])
def test_the_mtp_head_in_fp8_drafts_in_graphs_without_waiting_and_changes_no_bit(start_with_mtp_head, monkeypatch):
    drafted, results = mtp.record_drafts(monkeypatch), []
    for speculation in ("off", "auto"):
        rig = start_with_mtp_head(speculation=speculation)
        completions = [each for samples in mtp.conversation(rig) for each in samples.completions]
        results.append([(each.tokens.tolist(), each.logprobs.tolist()) for each in completions])
    assert results[0] == results[1]
    # The oracle does not round to FP8, which changes some draws. The test above holds the same code to a closer bound.
    assert mtp.share_of_expected_drafts(drafted, rig) > 0.75


@pytest.mark.parametrize("case", ["qwen3_5_text"])
def test_the_mtp_head_in_fp8_drafts_as_well_in_batches_of_every_size(start_with_mtp_head):
    assert mtp.rejections_where_noise_decides(start_with_mtp_head(plan={"max_sequences": 512}), sequences=128) == {}

"""Every Triton kernel against plain torch and PEFT: in the interpreter, or under `make test-gpu` on a GPU."""

import numpy as np
import pytest
import torch

from engine.records.training import Attach
from engine.records.weights import AdapterSpec
from engine.worker.device import Device
from engine.worker.kernels.base_weight import quantize_rows
from engine.worker.kernels.interface import VOCABULARY_BLOCK, Cutoffs, Noise, SamplingLimits
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.kernels.torch.truncation import drop_cut
from engine.worker.kernels.triton import attention_tables, attention_tiling, key_tiles, matmul, rows
from engine.worker.kernels.triton.kernels import TritonKernels
from engine.worker.sampling.processors import Processing, upload_processors
from tests.tiny import save_tiny_model
from tests.worker.families import NATIVE
from tests.worker.harness import (
    Rig,
    backpropagate,
    branching,
    completion_logprobs,
    gradient_error,
    launch_for,
    sample,
    train,
    with_tokens,
)
from tests.worker.kernels.interpreter import ON_GPU, kernel_rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

LOGPROB_ERROR, GRADIENT_ERROR = (0.06, 0.15) if ON_GPU else (1e-4, 1e-4)
ONE_WINDOWED_LAYER = {"num_hidden_layers": 1, "sliding_window": 24, "layer_types": ["sliding_attention"]}
SHAPES = {
    # No width here suits the kernels' blocks, and the MLP's sum is split.
    "gemma2": ONE_WINDOWED_LAYER | {"head_dim": 24, "intermediate_size": 1030, "vocab_size": 601},
    "gpt_oss": ONE_WINDOWED_LAYER | {"num_attention_heads": 6, "intermediate_size": 32},
    "qwen3_5_moe_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_key_value_heads": 1},
    # In bfloat16, rounding would choose among so few blocks. `test_indexer.py` goes past the budget on a GPU too.
    "qwen4_moe_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    | {"hc_count": 3, "hc_lowrank": 24, "num_experts": 2, "indexer_budget": 128 if ON_GPU else 16},
    # A head takes two blocks of values, the second mostly empty.
    "nemotron_h": {
        "hybrid_override_pattern": "ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 80,
        "num_key_value_heads": 1,
    },
}


@pytest.mark.parametrize("model_type", SHAPES)
def test_kernels_match_peft_beside_a_tenant_that_is_nan(model_type, tmp_path):
    model = save_tiny_model(tmp_path / "model", model_type, **NATIVE[model_type] | SHAPES[model_type])
    plain, rig = Rig(model, tmp_path / "plain"), kernel_rig(model, tmp_path, micro_batch_tokens=256)
    broken = "broken", AdapterSpec(4, 0, expert_layout="shared_outer")
    rig.do(Attach(*broken))
    rig.poison(broken[0])
    trains_attention = model_type in ("nemotron_h", "qwen4_moe_text")  # whose `per_expert` layout adds to attention
    tenants = [
        plain.tenant(rank=40, expert_layout="shared_outer"),
        plain.tenant(rank=3, seed=1, train_attn=trains_attention, train_unembed=False),
    ]
    rig.do(*(Attach(name, spec, plain.save(name)) for name, spec in tenants))
    trunk = np.random.default_rng(0).integers(0, 256, 70)
    tree = [trunk, np.concatenate([trunk[:32], [1, 2]]), np.concatenate([trunk[:64], [3]]), trunk[:1]]
    batches = [with_tokens(train(tenants[0][0], list(map(len, tree))), tree), train(tenants[1][0], [9], width=2)]
    requests = [sample(rig.publish(*tenant), 63 - 50 * index, max_tokens=3) for index, tenant in enumerate(tenants)]

    lost, *scored = rig.run(train(broken[0], [11]), *batches)
    refused, *sampled = rig.run(sample(rig.publish(*broken), 20, max_tokens=3), *requests)

    assert np.isnan(lost.loss)
    assert "not finite" in refused.message
    for tenant, batch, result, request, samples in zip(tenants, batches, scored, requests, sampled, strict=True):
        oracle, (completion,) = rig.oracle(*tenant), samples.completions
        assert np.abs(result.logprobs - backpropagate(oracle, batch).numpy()).mean() < LOGPROB_ERROR
        assert gradient_error(rig.gradients(tenant[0]), oracle) < GRADIENT_ERROR
        expected = completion_logprobs(oracle, request.prompt, completion)
        assert np.abs(completion.logprobs - expected).mean() < 2 * LOGPROB_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", SHAPES)
def test_a_full_fine_tune_trains_and_samples_on_its_own_weights(model_type, tmp_path):
    model = save_tiny_model(tmp_path / "model", model_type, **NATIVE[model_type] | SHAPES[model_type])
    rig = kernel_rig(model, tmp_path, micro_batch_tokens=256)
    tenant = rig.tenant(rank=0)
    batch, request = train(tenant[0], [70, 9]), sample(rig.publish(*tenant), 19, max_tokens=3)

    scored, sampled = rig.run(batch, request)

    oracle, (completion,) = rig.oracle(*tenant), sampled.completions
    assert np.abs(scored.logprobs - backpropagate(oracle, batch).numpy()).mean() < LOGPROB_ERROR
    assert gradient_error(rig.gradients(tenant[0]), oracle) < GRADIENT_ERROR
    expected = completion_logprobs(oracle, request.prompt, completion)
    assert np.abs(completion.logprobs - expected).mean() < 2 * LOGPROB_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("rows_a_piece", [4, 1000], ids=["in a graph", "too many for a graph"])
def test_a_prompt_s_keys_get_the_right_gradient_in_pieces(rows_a_piece, tmp_path, monkeypatch):
    monkeypatch.setattr(key_tiles, "_PIECE_ROWS", 32)
    if rows_a_piece == 4:  # This tiling gives the keys and the values a program each.
        monkeypatch.setattr(attention_tables, "tiling_for", lambda _: attention_tiling._HOPPER_256)
    monkeypatch.setattr(key_tiles, "most_pieces", lambda rows, _: rows // rows_a_piece)
    model = save_tiny_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    plain, rig = Rig(model, tmp_path / "plain"), kernel_rig(model, tmp_path, micro_batch_tokens=256)
    name, spec = plain.tenant()
    tree, cut, found = branching(np.random.default_rng(0), prefix=96), key_tiles.key_tiles, []
    batch = with_tokens(train(name, list(map(len, tree))), tree)
    monkeypatch.setattr(key_tiles, "key_tiles", lambda *arguments: found.append(cut(*arguments)) or found[-1])
    asked, answers = rig.worker.model.runs_as_graph, []
    monkeypatch.setattr(rig.worker.model, "runs_as_graph", lambda batch: answers.append(asked(batch)) or answers[-1])

    rig.do(Attach(name, spec, plain.save(name)), batch)

    assert answers == [rows_a_piece == 4]  # The trainer sets memory aside for a batch that gets no graph.
    backpropagate(oracle := rig.oracle(name, spec), batch)
    assert gradient_error(rig.gradients(name), oracle) < GRADIENT_ERROR
    assert [split.end_pieces[-1] > 4 for _, split in found] == [True] * (1 if rows_a_piece == 4 else 2)


def test_the_kernels_pass_the_start_up_check_with_fp8_weights_and_cache(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", **NATIVE["qwen3_moe"], num_hidden_layers=1)
    settings = {"quantize": "fp8", "kv_cache_dtype": "fp8", "micro_batch_tokens": 128}
    plain, rig = Rig(model, tmp_path / "plain", **settings), kernel_rig(model, tmp_path, checks=True, **settings)
    name, spec = plain.tenant(expert_layout="shared_outer")
    rig.do(Attach(name, spec, plain.save(name)))
    expected, found = (each.do(train(name, [12])).logprobs for each in (plain, rig))
    assert np.abs(found - expected).mean() < 0.1
    expected, found = (torch.cat([each.flatten() for each in one.gradients(name).values()]) for one in (plain, rig))
    assert (found - expected).norm() < 0.3 * expected.norm()


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    return Device(launch_for("", tmp_path_factory.mktemp("device"), device="auto").settings)


def kept_by_sorting(row, temperature, top_k, top_p, min_p):
    values, order = row.double().sort(descending=True, stable=True)
    shares = (values[: int(top_k) or None] / max(temperature, 1e-6)).softmax(0)
    is_kept = ((shares.cumsum(0) - shares < top_p) | (top_p == 1)) & (shares >= min_p * shares[0])
    return sorted(order[: len(shares)][is_kept].tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("highest", [-3, 0, 4])
def test_truncation_keeps_what_a_stable_sort_keeps_however_many_logits_tie(device, monkeypatch, dtype, highest):
    monkeypatch.setattr("engine.worker.kernels.triton.kernels._ROW_BLOCK", 512)  # so that ties span several blocks
    limits = [(1, 0, 1, 0), (1, 1, 1, 0), (1, 99, 1, 0), (0.7, 0, 0.9, 0), (2, 70, 0.61, 0), (1, 150, 0.999, 0)]
    limits += [(1, 0, 1, 0.1), (1, 5, 1, 1), (0, 0, 0.31, 0), (1, 0, 1e-9, 0)]
    steps = torch.randint(40, (len(limits), 1500), generator=torch.Generator().manual_seed(0))
    logits, tokens = (highest - steps / 4).to(device.where, dtype), torch.arange(1500, device=device.where)
    truncation = SamplingLimits(*(column.clone() for column in torch.tensor(limits, device=device.where).T))
    expected = [kept_by_sorting(row, *own) for row, own in zip(logits, limits, strict=True)]
    assert [len(expected[row]) for row in (0, 1, 2, 7, 9)] == [1500, 1, 99, 5, 1]

    for kernels in (TorchKernels(device), TritonKernels(device, 32, exact=False)):
        cutoffs = kernels.cutoffs(logits, truncation)
        kept = drop_cut(logits, tokens, cutoffs)
        assert [tokens[row.isfinite()].tolist() for row in kept] == expected
        by_block = torch.stack([block.float().logsumexp(1) for block in kept.split(VOCABULARY_BLOCK, 1)], 1)
        torch.testing.assert_close(kernels.soft_maxima(logits, torch.ones_like(cutoffs.least), cutoffs), by_block)


def test_the_choice_kernel_takes_the_token_that_torch_takes_and_a_real_one_among_nans(device):
    generator, vocabulary = torch.Generator().manual_seed(0), 2 * VOCABULARY_BLOCK + 70
    logits = torch.randn(24, vocabulary, generator=generator).round().to(device.where, device.dtype)
    keys, positions = (torch.randint(1 << 32, shape, generator=generator) for shape in ((24, 2), (24,)))
    noise, temperatures = (
        Noise(keys.to(device.where), positions.to(device.where)),
        torch.full((24,), 5.0).to(device.where),
    )
    logits[0] = torch.nan
    least = torch.tensor([-torch.inf, 2], device=device.where).repeat(12)
    cutoffs, in_torch = Cutoffs(least, torch.full_like(least, 300)), TorchKernels(device)
    maxima = in_torch.soft_maxima(logits, torch.ones_like(least), cutoffs)

    found = TritonKernels(device, 32, exact=False).choose(logits, maxima, temperatures, cutoffs, noise)

    assert torch.equal(found[1:], in_torch.choose(logits, maxima, temperatures, cutoffs, noise)[1:])
    assert set((found // VOCABULARY_BLOCK).tolist()) == {0, 1, 2}
    assert 0 <= found[0] < vocabulary


def test_logsumexp_joins_its_blocks_and_keeps_a_nan(device, monkeypatch):
    monkeypatch.setattr("engine.worker.kernels.triton.kernels._ROW_BLOCK", 256)
    logits = (9 * torch.randn(3, 1500, generator=torch.Generator().manual_seed(0))).to(device.where, device.dtype)
    logits[1, :512], logits[2, 700] = -torch.inf, torch.nan
    found = TritonKernels(device, 32, exact=False).logsumexp(logits)
    torch.testing.assert_close(found, logits.float().logsumexp(1), equal_nan=True)


def test_the_processing_kernel_gives_the_bits_that_torch_gives(device, monkeypatch):
    monkeypatch.setattr("engine.worker.kernels.triton.kernels._ROW_BLOCK", 256)
    rng, vocabulary, words = np.random.default_rng(0), 1500, 48
    logits = torch.tensor(rng.normal(0, 4, (5, vocabulary))).to(device.where, device.dtype)

    def adjustments(count):
        columns = rng.permutation(vocabulary)[:count], *rng.uniform([-100, 0.5, -2], [100, 2, 2], (count, 3)).T
        return np.stack(columns, 1).astype(np.float32)

    masks = rng.integers(-(1 << 31), 1 << 31, (2, words), np.int32)
    # The last row's likeliest token is lowered, so that its maximum is no longer the logits' own.
    lowered = np.float32([[int(logits[4].argmax()), -100, 1, 0]])
    own = {
        0: (adjustments(700), masks[0]),
        2: (adjustments(0), masks[1]),
        3: (adjustments(9), None),
        4: (lowered, None),
    }
    processing = {row: Processing(*each) for row, each in own.items()}
    processors = upload_processors(list(map(processing.get, range(5))), words, device.upload)

    found = TritonKernels(device, 32, exact=False).process_logits(logits, processors)

    assert torch.equal(found, TorchKernels(device).process_logits(logits, processors))
    assert torch.equal(found[1], logits[1]) and not found[list(own)].amax(1).any()


@pytest.mark.gpu
def test_the_routing_kernel_matches_torch_and_takes_distinct_experts_among_ties_and_nans(device):
    generator, kernels = torch.Generator().manual_seed(0), TritonKernels(device, 32, exact=False)
    logits = torch.randn(9, 60, generator=generator).to(device.where).requires_grad_()
    d_shares = torch.randn(9, 6, generator=generator).to(device.where)
    found, expected = (
        (chosen, shares, *torch.autograd.grad(shares, logits, d_shares))
        for chosen, shares in (kernels.top_k_softmax(logits, 6), TorchKernels(device).top_k_softmax(logits, 6))
    )
    torch.testing.assert_close(found, expected)

    alike = torch.tensor([0, torch.nan, torch.inf, -torch.inf], device=device.where)[:, None].repeat(1, 60)
    chosen, shares = kernels.top_k_softmax(alike, 6)
    assert chosen.tolist() == [list(range(6))] * 4
    assert shares.isnan().all(1).tolist() == [False, True, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("tile_rows", [64, 128])
def test_experts_in_fp8_give_every_value_exactly(device, tile_rows):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    weights = torch.stack([values.roll(shift) for shift in range(40)]).view(2, 160, 32)
    x, tiles = torch.eye(32, device=device.where, dtype=device.dtype), torch.tensor([1, 0, 32, 1], device=device.where)
    stored, scales = weights.to(device.where, torch.float8_e4m3fn), torch.full((2, 160), 2.0, device=device.where)

    found = matmul.grouped_matmul(x, None, stored, (scales, None), tiles, tile_rows)

    assert torch.equal(found.float().cpu(), 2 * weights[1].T)


def test_the_kernels_around_fp8_products_match_torch(device):
    x, factors = torch.randn(3, 200, device=device.where), torch.rand(200, device=device.where)
    (values, scales), (expected, expected_scales) = rows.quantize(x, factors, 208), quantize_rows(x * factors)
    torch.testing.assert_close(scales, expected_scales)
    # The interpreter rounds to FP8 in its own way.
    assert (values.float()[:, :200] - expected.float()).norm() < 0.15 * expected.float().norm()
    assert values.shape == (3, 208) and not values.float()[:, 200:].any()
    assert torch.equal(matmul.transposed(expected, 16).float(), torch.nn.functional.pad(expected.float().T, (0, 13)))

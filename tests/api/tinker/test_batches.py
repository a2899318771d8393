from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.api.tinker.batches import MAX_DATUMS, forward_backward, parse_request
from engine.api.tinker.protobuf import messages
from engine.records.errors import UserError
from tests.api.wire import MODEL, batch_request, datum, policy_datum, sparse, tensor
from tests.tiny import CONTEXT_LENGTH, VOCAB_SIZE


def test_flat_wide_and_sparse_datums_are_laid_end_to_end():
    wide = datum([7, 8], target_tokens=[[1, 2], [3, 4]], weights=sparse([0.5], [0, 0, 1], [1], [2, 2]))
    batch = forward_backward(batch_request(datum([5], target_tokens=[9], weights=[2]), wide), MODEL).batch
    assert (batch.lengths.tolist(), batch.widths.tolist(), batch.tokens.tolist()) == ([1, 2], [0, 2], [5, 7, 8])
    assert batch.targets.tolist() == [[9, 0], [1, 2], [3, 4]]
    assert batch.inputs["weights"].tolist() == [[2, 0], [0, 0], [0, 0.5]]
    assert (batch.tokens.dtype, batch.targets.dtype, batch.inputs["weights"].dtype) == ("int32", "int32", "float32")


def test_the_bounds_themselves_are_allowed():
    tokens = [0, VOCAB_SIZE - 1] * (CONTEXT_LENGTH // 2)
    batch = forward_backward(batch_request(datum(tokens, target_tokens=tokens)), MODEL).batch
    assert batch.targets[:, 0].tolist() == tokens


def test_a_loss_config_is_laid_over_its_defaults():
    request = batch_request(policy_datum(), loss_fn="ppo", loss_fn_config={"clip_high_threshold": 1.5})
    assert forward_backward(request, MODEL).config == {"clip_low_threshold": 0.8, "clip_high_threshold": 1.5}


def ppo(**fields):
    return batch_request(policy_datum(), loss_fn="ppo", **fields)


def second(*tokens, **inputs):
    return batch_request(datum(), datum(*tokens, **inputs))


def square(weights):
    return second([1, 2], target_tokens=[[1, 2], [3, 4]], weights=weights)


WRONG = {
    r"data\[1\].model_input\[1\] is -1, .* 0 to 271": second([1, -1]),
    r"data\[1\].model_input\[0\] is 272": second([VOCAB_SIZE]),
    r"data\[1\].target_tokens\[2\] is -100": second(target_tokens=[1, 2, -100]),
    r"data\[1\].target_tokens\[0\] is 4294967297": second(target_tokens=[2**32 + 1, 2, 3]),
    r"data\[1\].weights\[1\] is nan": second(weights=[1, np.nan, 1]),
    r"data\[1\].weights\[1, 0\] is inf": square([[1, 1], [np.inf, 1]]),
    "has 0 tokens": second([]),
    "has 1025 tokens, but a sequence has 1 to 1024": second([1] * (CONTEXT_LENGTH + 1)),
    r"shape \[2\], but model_input has 3 tokens": second(target_tokens=[1, 2]),
    r"'weights'\] has the shape \[4\], but target_tokens has \[3\]": second(weights=[1.0] * 4),
    "one or two dimensions": second(target_tokens=[[[1]]] * 3),
    "must hold integers": second(target_tokens=[1.0, 2.0, 3.0]),
    r"has \['weights'\], but cross_entropy takes": second(target_tokens=None),
    r"has \['logprobs', 'target_tokens'\], but ppo": batch_request(policy_datum(advantages=None), loss_fn="ppo"),
    "a field that is newer": batch_request(messages.Datum.FromString(datum().SerializeToString() + b"\xf8\x07\x01")),
    r"has \['mask', 'target_tokens', 'weights'\]": second(mask=[1.0] * 3),
    "not a whole number of float32": second(weights=messages.Tensor(dense=b"abc", dtype=messages.DTYPE_FLOAT32)),
    "must be float32 or int64": second(weights=messages.Tensor(dense=b"abcdef", dtype=messages.DTYPE_BFLOAT16)),
    "sparse indices that do not fit": square(sparse([1.0], [0, 1, 1], [2], [2, 2])),
    "lists an element twice": square(sparse([1.0, 2.0], [0, 2, 2], [1, 1], [2, 2])),
    "4,000,000,000 values": square(sparse([1.0], [0, 1, 1], [0], [2, 2_000_000_000])),
    "at 40000 for each position": batch_request(
        datum([1] * 1000), datum([1], target_tokens=[[1] * 40000], weights=[[1.0] * 40000])
    ),
    "kind image_asset_pointer.* fetches no URL": batch_request(
        messages.Datum(model_input=[{"image_asset_pointer": {"location": "cat.png"}}])
    ),
    "override_dimensions is not": batch_request(messages.Datum(model_input=[{"image": {"override_dimensions": {}}}])),
    r"model_input\[0\] is an image, but .* takes only text": batch_request(
        messages.Datum(model_input=[{"image": {"data": b"png"}}])
    ),
    "data is empty": batch_request(),
    "number of datums": batch_request(*[messages.Datum()] * (MAX_DATUMS + 1)),
    "'mse' is not supported: the losses are cross_entropy": batch_request(datum(), loss_fn="mse"),
    "model_input_spans is missing": batch_request(policy_datum(), loss_fn="stable_reinforce"),
    "head_losses": batch_request(datum(), head_losses={"value": {}}),
    r"only cross_entropy takes \[N, K\]": batch_request(policy_datum(target_tokens=[[1, 2]] * 3), loss_fn="ppo"),
    "has 'beta', but ppo takes clip_low_threshold": ppo(loss_fn_config={"beta": 1}),
    "is nan, but must be a finite number": ppo(loss_fn_config={"clip_low_threshold": np.nan}),
    "is 'low', but must be a finite number": ppo(loss_fn_config_v2={"clip_low_threshold": {"text": "low"}}),
    "2.0, which is above clip_high_threshold": ppo(loss_fn_config={"clip_low_threshold": 2}),
    "marks no token": batch_request(policy_datum(sequence_ratio_mask=[0.0] * 3), loss_fn="gspo"),
}


@pytest.mark.parametrize("cause", WRONG)
def test_what_is_wrong_is_named(cause):
    with pytest.raises(UserError, match=cause):
        forward_backward(WRONG[cause], MODEL)


def check_is_safe_for_the_worker_or_refused(body):
    with suppress(UserError):
        batch = forward_backward(parse_request(body), MODEL).batch
        assert batch.lengths.min() >= 1
        assert batch.lengths.sum() == len(batch.tokens) == len(batch.targets)
        assert all(0 <= ids.min() <= ids.max() < VOCAB_SIZE for ids in (batch.tokens, batch.targets))
        assert all(
            np.isfinite(values).all() and values.shape == batch.targets.shape for values in batch.inputs.values()
        )


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_never_reach_the_worker(changes):
    body = bytearray(square(sparse([0.5, 2.0], [0, 1, 2], [1, 0], [2, 2])).SerializeToString(deterministic=True))
    for place, value in changes:
        body[place % len(body)] = value
    check_is_safe_for_the_worker_or_refused(bytes(body))


SIZES = st.lists(st.sampled_from([0, 1, 2, 3, -1, 2**31, 2**62, -(2**63)]), max_size=4)


@settings(max_examples=200)
@given(values=SIZES, row_starts=SIZES, columns=SIZES, shape=SIZES, is_sparse=st.booleans())
def test_no_shape_or_index_gets_past_the_checks(values, row_starts, columns, shape, is_sparse):
    odd = sparse(np.array(values, int), np.array(row_starts, int), np.array(columns, int), shape)
    if not is_sparse:
        odd.dense = tensor(np.array(values, int)).dense
    check_is_safe_for_the_worker_or_refused(second([1, 2], target_tokens=odd, weights=odd).SerializeToString())

import numpy as np
import pytest

from engine.api.tinker.batches import forward_backward
from engine.api.tinker.provenance import with_sampler_top
from engine.records.errors import UserError
from engine.records.sampling import RECORDED_TOP, Candidates, SamplingRecord
from engine.records.weights import AdapterSpec
from engine.store import Run, Store
from tests.api.wire import MODEL, batch_request, policy_datum

RUN = Run(id="run", session_id="own", owner="ada", base_model="tiny", spec=AdapterSpec(1, 0))


def record(tokens, first):
    top = np.arange(first, first + len(tokens) * RECORDED_TOP, dtype=np.int32).reshape(len(tokens), -1)
    return SamplingRecord(np.array(tokens, np.int32), Candidates(top, -top.astype(np.float32)))


@pytest.fixture(scope="module")
def accept(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("data"), flush=False) as store:
        records = store.journal.sampling_records
        records.add("own", "a", [record([4, 4], 0), record([4], 100), record([4, 5], 0), record([4, 4], 1000)])
        records.add("another", "b", [record([4, 4], 0)])
        yield lambda request: with_sampler_top(forward_backward(request, MODEL), RUN, MODEL, request.data, records)


def prompt(length):
    return {"prompt_tokens": {"sequence_id": "any", "length": length}}


def sampled(sequence_id, length, offset=0):
    return {"sampled_tokens": {"sequence_id": sequence_id, "length": length, "offset": offset}}


def spanned(*spans, advantages=(0.0, 1.0, 1.0)):
    one = policy_datum(advantages=advantages)
    one.model_input_spans.add(**prompt(3))
    for span in spans:
        one.loss_fn_input_spans.add(**span)
    return one


def request(*data, **config):
    words = {name: {"text" if isinstance(value, str) else "number": value} for name, value in config.items()}
    return batch_request(*data, loss_fn="stable_reinforce", loss_fn_config_v2=words)


def test_each_token_with_an_advantage_gets_its_top_and_the_others_need_no_record(accept):
    turns = spanned(sampled("a:1", 1), prompt(0), sampled("a:0", 2), advantages=[2.0, 0.0, -1.0])
    command = accept(request(spanned(prompt(1), sampled("none", 2), advantages=[0.0] * 3), turns, kl_estimator="k3"))
    assert command.config == {"kl_coeff": 0.01, "kl_estimator": "k3"}
    assert command.batch.inputs["is_sampled"][:, 0].tolist() == [False] + [True] * 5
    assert command.batch.sampler_top.tokens[:, 0].tolist() == [100, RECORDED_TOP]
    assert command.batch.sampler_top.logprobs[:, 0].tolist() == [-100, -RECORDED_TOP]


GOOD = spanned(prompt(1), sampled("a:0", 2))
WRONG = {
    r"data\[1\].loss_fn_input_spans is missing": request(GOOD, spanned()),
    "covers 2 positions, but the datum has 3": request(spanned(sampled("a:0", 2))),
    r"spans\[1\] needs a kind": request(spanned(prompt(4), sampled("a:0", -1))),
    r"spans\[0\] needs a kind": request(spanned({}, prompt(3))),
    r"data\[1\].advantages\[0\] is not zero": request(GOOD, spanned(prompt(3), advantages=[1.0, 0.0, 0.0])),
    "'none', of which this session has no record.*record_stability_info": request(spanned(sampled("none", 3))),
    "'b:0', of which this session has no record": request(spanned(prompt(1), sampled("b:0", 2))),
    "length 3, but must cover all its 2 tokens": request(spanned(sampled("a:0", 3))),
    "offset 1 and length 2": request(spanned(prompt(1), sampled("a:0", 2, offset=1))),
    "token 1 is 5, but target_tokens has 4": request(spanned(prompt(1), sampled("a:2", 2))),
    "a larger vocabulary": request(spanned(prompt(1), sampled("a:3", 2))),
    "is 'k2', but must be k1 or k3": request(GOOD, kl_estimator="k2"),
    "is 1.0, but must be k1 or k3": request(GOOD, kl_estimator=1),
    "kl_coeff'] is -1": request(GOOD, kl_coeff=-1),
}


@pytest.mark.parametrize("cause", WRONG)
def test_wrong_provenance_is_refused_by_name(accept, cause):
    with pytest.raises(UserError, match=cause):
        accept(WRONG[cause])

"""What one user has sent saves another no work, so neither counts nor timing can confirm a guess at it."""

from unittest.mock import Mock

import llguidance
import pytest

from engine.worker.batch.packed import Mode
from tests.photos import photo
from tests.tiny import save_qwen3_5
from tests.worker.harness import Rig, record_passes, rows_of, sample, tokens_of
from tests.worker.images import sampling, training

pytestmark = pytest.mark.slow

USERS = ("ada", "bob", "ada", "bob")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has recurrent layers, and takes images."""
    folder = tmp_path_factory.mktemp("private")
    return Rig(save_qwen3_5(folder / "model"), folder)


@pytest.mark.parametrize("model", ["rig", "hybrid"])
def test_a_prefix_is_reused_by_its_own_user_alone(model, request):
    rig = request.getfixturevalue(model)
    for version in (None, rig.publish(*rig.tenant())):
        results = [rig.do(sample(version, 70), user=user) for user in USERS]
        assert [each.cached_tokens for each in results] == [0, 0, 64, 64]
        assert all(tokens_of(each) == tokens_of(results[0]) for each in results)


@pytest.mark.parametrize("model", ["rig", "hybrid"])
def test_a_reply_is_reused_by_its_own_user_alone(model, request):
    rig, prompt = request.getfixturevalue(model), [11, 12, 13, 14, 15]
    [reply] = tokens_of(rig.do(sample(None, prompt, max_tokens=32), user="ada"))
    next_turn = sample(None, [*prompt, *reply, 1, 2], max_tokens=1)
    assert [rig.do(next_turn, user=user).cached_tokens for user in ("bob", "ada")] == [0, 32]


def test_a_prefill_in_flight_is_joined_by_its_own_user_alone(hybrid, monkeypatch):
    monkeypatch.setattr(hybrid.worker.model, "forward", hybrid.worker.model.forward)  # to be put back
    answers, batches = [], record_passes(hybrid)
    hybrid.submit(*((sample(None, 66, tenant=user), answers.append) for user in USERS), users=USERS)
    hybrid.run()
    assert sorted(each.cached_tokens for each in answers) == [0, 0, 64, 64]
    assert rows_of(batches, Mode.PREFILL) == 2 * 66 + 2 * 2


def test_an_image_is_encoded_once_for_each_user(hybrid, monkeypatch):
    parts, tower, (tenant, _) = [[1, 2], photo(0, 29, 41), [3]], hybrid.worker.model.tower, hybrid.tenant()
    monkeypatch.setattr(tower, "encode", encode := Mock(wraps=tower.encode))
    sampled, trained, counts = sampling(hybrid, None, parts), training(hybrid, tenant, [parts]), []
    for command, user in [(sampled, "ada"), (trained, "ada"), (sampled, "bob"), (trained, "eve"), (sampled, "eve")]:
        hybrid.do(command, user=user)
        counts.append(encode.call_count)
    assert counts == [1, 1, 2, 3, 3]


def test_prompts_that_differ_only_in_their_image_get_different_noise(hybrid):
    requests = [sampling(hybrid, None, [photo(seed, 5, 3), [3]], params={"temperature": 1e4}) for seed in (0, 1, 0)]
    first, other, again = (tokens_of(each)[0] for each in hybrid.run(*requests))
    assert first == again
    assert not any(own == others for own, others in zip(first, other, strict=True))


def test_a_grammar_is_compiled_once_for_each_user(rig, monkeypatch):
    monkeypatch.setattr(llguidance, "LLMatcher", compile_grammar := Mock(wraps=llguidance.LLMatcher))
    counts = []
    for user in USERS:
        rig.do(sample(None, 3, max_tokens=1, params={"grammar": 'start: "a secret"'}), user=user)
        counts.append(compile_grammar.call_count)
    assert counts == [1, 2, 2, 2]

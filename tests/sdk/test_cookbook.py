import json

import pytest

from tests.sdk.clients import needs_sdks, run_client
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.slow, needs_sdks]


def test_the_cookbooks_loops_train_and_resume(server, tiny_model, tmp_path):
    run_client(server, ["cookbook", "cookbook-dependencies/site-packages"], "cookbook_loops.py", tiny_model, tmp_path)

    def rows(loop, name):
        return [json.loads(line) for line in (tmp_path / loop / f"{name}.jsonl").read_text().splitlines()]

    for loop in ("supervised", "rl", "preference"):
        first, *_, last = (row["state_path"].split("/")[2] for row in rows(loop, "checkpoints"))
        assert first != last  # the second run finished what the first began

    supervised, policy = rows("supervised", "metrics"), rows("rl", "metrics")[:4]
    assert supervised[-1]["train_mean_nll"] < supervised[0]["train_mean_nll"] / 2
    assert [row["step:max"] for row in policy] == [1, 2, 3, 4]  # the optimizer's count carries over
    assert max(abs(row["optim/kl_sample_train_v1"]) for row in policy) < 1e-4
    preference = [row["dpo_loss"] for row in rows("preference", "metrics")]
    assert preference[3] < preference[0] / 2
    assert preference[4:] == pytest.approx(preference[2:4], rel=1e-3)


def lucky_model(folder, phrases):
    """Each phrase is one token, so that random weights earn a reward now and then."""
    from tokenizers import Tokenizer

    file = save_tiny_model(folder, max_position_embeddings=4096) / "tokenizer.json"
    described = json.loads(file.read_text())
    del described["added_tokens"][1:]
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_tokens(phrases)
    tokenizer.save(str(file))
    return folder


def test_recipes_train_with_their_default_losses_on_a_model_that_the_cookbook_does_not_know(start_server, tmp_path):
    policy = lucky_model(tmp_path / "policy", [f"\\boxed{{1}}{' ' * n}" for n in range(15)])
    grader = lucky_model(tmp_path / "grader", [f"<score>{n / 14:.2f}</score>\n\nUser:" for n in range(15)])
    server = start_server("--extra-model", grader, "--prewarm-inference", model=policy)
    packages = ["cookbook", "cookbook-dependencies/site-packages"]
    run_client(server, packages, "cookbook_recipes.py", policy, grader, tmp_path)

    def steps(recipe):
        rows = map(json.loads, (tmp_path / recipe / "metrics.jsonl").read_text().splitlines())
        return [row for row in rows if "step:max" in row]

    first, *_, last = (row["train_mean_nll"] for row in steps("sl_loop"))
    assert last < first
    for recipe in ("rl_loop", "math_rl.train", "rubric.train"):
        assert json.loads((tmp_path / recipe / "config.json").read_text())["loss_fn"] == "stable_reinforce"
        assert [row["step:max"] for row in steps(recipe)] == [1, 2, 3], recipe
        assert any(row["grad_norm:mean"] > 0 for row in steps(recipe)), recipe

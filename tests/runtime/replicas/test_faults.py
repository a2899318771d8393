"""A server with two replicas, through real processes and the SDK."""

import json
import os
import re
import signal

import pytest
import tinker

from engine.cli import main
from tests.api.admin.browser import WIDTHS, Page, chromium
from tests.runtime.replicas.script import GROUP, PARAMS, assert_both_compute_one_runs_batch, play, replicas, strike
from tests.runtime.scripts import PROMPT, Learner, greedy
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_model):
    with Server(tmp_path_factory.mktemp("pair"), tiny_model, "--trainer-replicas", 2, "--worker-timeout", 3) as server:
        server.prewarm()
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    """Two rounds on a server with one replica."""
    return play(server, [None, None])


def all_up(server):
    return wait_until(lambda: all(each["phase"] == "up" for each in replicas(server)) and replicas(server))


def routed(server):
    return [each["routed_sequences"] for each in replicas(server)]


def test_a_group_and_a_conversation_stay_on_one_replica_and_a_large_group_takes_both(pair):
    def gained(action):
        before = routed(pair)
        action()
        return sorted(after - earlier for after, earlier in zip(routed(pair), before, strict=True))

    def converse():
        tokens = list(range(3, 60))
        for turn in range(4):
            reply = sampler.sample(tinker.ModelInput.from_ints(tokens), 1, PARAMS).result().sequences[0]
            tokens += [*reply.tokens, turn]

    all_up(pair)
    with pair.client() as service:
        sampler = service.create_sampling_client(base_model=pair.model).result()
        assert gained(lambda: sampler.sample(PROMPT, 8, PARAMS).result()) == [0, 8]
        assert gained(converse) == [0, 4]
        assert gained(lambda: sampler.sample(PROMPT, GROUP, PARAMS).result()) == [8, 8]
    metrics = pair.http.get("/metrics").text
    assert 'warmloop_replica_up{replica="1"} 1.0' in metrics and 'warmloop_memory_bytes{replica="1"}' in metrics


def test_two_replicas_give_one_replicas_bits_through_a_kill_of_one_and_a_hang_of_the_other(pair, undisturbed):
    before = pair.runtime()
    assert_both_compute_one_runs_batch(pair)
    faults = [strike(pair, 0, signal.SIGKILL), strike(pair, 1, signal.SIGSTOP)]
    play(pair, faults).assert_equals(undisturbed, exact=False)

    wait_until(lambda: [each["restarts"] for each in replicas(pair)] == [1, 1])
    assert all(pair.runtime()[key] == before[key] for key in ("epoch", "placement_group", "proxy_url"))


@pytest.fixture
def shown(pair):
    """The replicas while one of them is home to a run."""
    with pair.client() as service:
        all_up(pair)
        Learner(service, pair.model)
        yield replicas(pair)


def test_status_lists_the_replicas_in_a_terminal(pair, shown, capsys):
    main(["status", "--url", pair.url, "--api-key", pair.key])
    rows = [re.findall(r"\w+", line) for line in capsys.readouterr().out.splitlines()]
    for each in shown:
        assert [str(each[key]) for key in ("index", "phase", "runs", "routed_sequences", "restarts")] in rows


def test_the_page_lists_the_replicas(pair, shown):
    with chromium() as browser:
        page = Page(browser, pair.url)
        page.open(pair.key, "server")
        page.find("#replicas td")
        for title, key in {"Replica": "index", "Phase": "phase", "Runs": "runs", "Restarts": "restarts"}.items():
            assert page.column("#replicas", title) == [str(each[key]) for each in shown]
        (home,) = [each["index"] for each in shown if each["runs"]]
        assert f"attached, replica {home}" in page.text("body")
        for width in WIDTHS:
            page.resize(width)
            page.until(lambda: not page.overflowing())
        assert not page.script_errors()


def test_a_run_goes_on_in_its_own_process_while_the_other_replica_is_down(pair):
    all_up(pair)
    with pair.client() as service:
        learner = Learner(service, pair.model)
        learner.step()
        sampler = learner.publish()
        expected = greedy(sampler).tokens
        (home,) = [each for each in replicas(pair) if each["runs"]]
        replayed = [line for line in pair.http.get("/metrics").text.splitlines() if "warmloop_replayed" in line]

        os.kill(replicas(pair)[1 - home["index"]]["worker_pids"][0], signal.SIGKILL)
        learner.step()
        assert greedy(sampler).tokens == expected
        assert len(sampler.sample(PROMPT, GROUP, PARAMS).result().sequences) == GROUP
        assert replicas(pair)[home["index"]]["worker_pids"] == home["worker_pids"]
        assert replayed and set(replayed) <= set(pair.http.get("/metrics").text.splitlines())


def test_a_full_fine_tune_samples_on_both_replicas_and_outlives_its_home(pair):
    def run(each, fault):
        with each.client() as service:
            learner = Learner(service, each.model, rank=0)
            learner.step()
            group = learner.publish().sample(PROMPT, GROUP, PARAMS).result()
            fault()
            learner.step()
            return learner.losses, [sequence.tokens for sequence in group.sequences], learner.greedy()

    def kill_its_home():
        assert all(after > earlier for after, earlier in zip(routed(pair), before, strict=True))
        (home,) = [each for each in replicas(pair) if each["runs"]]
        os.kill(home["worker_pids"][0], signal.SIGKILL)

    all_up(pair)
    before = routed(pair)
    assert run(pair, kill_its_home) == run(pair, lambda: None)


def test_a_stream_goes_on_from_the_other_replica(pair):
    """This follows the full fine-tune, which its tenant would keep out, having no client to close."""

    def streamed(kills):
        body = {"model": pair.model, "prompt": [5, 6, 7], "max_tokens": 600, "temperature": 0, "ignore_eos": True}
        before, tokens = routed(pair), []
        with pair.http.stream(
            "POST", "/oai/api/v1/completions", json=body | {"stream": True, "return_token_ids": True}
        ) as reply:
            for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                if kills and not tokens:
                    (busy,) = [each for each in replicas(pair) if each["routed_sequences"] > before[each["index"]]]
                    os.kill(busy["worker_pids"][0], signal.SIGKILL)
                tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
        return tokens, [after - earlier for after, earlier in zip(routed(pair), before, strict=True)]

    all_up(pair)
    expected, _ = streamed(kills=False)
    assert len(expected) == 600 and streamed(kills=True) == (expected, [1, 1])


def test_a_killed_server_goes_on_with_fewer_replicas_beside_another_model_that_has_two(pair, undisturbed, tmp_path):
    """This comes last, because it changes the server's settings."""

    def restart():
        wait_until(lambda: [each["runs"] for each in replicas(pair)] == [1, 1])
        config = tmp_path / "config.toml"
        config.write_text(
            f'[[extra_model]]\nbase_model = "{pair.model}"\nserved_model_name = "b"\ntrainer_replicas = 2'
        )
        pair._command += ["--trainer-replicas", "1", "--config", str(config)]
        pair.restart()

    play(pair, [restart, None]).assert_close(undisturbed)
    with pair.client() as service:
        learners = [Learner(service, name) for name in (pair.model, "b", "b")]
        for learner in learners:
            learner.step()
        first, *others = [(learner.losses, learner.greedy()) for learner in learners]
        assert others == [first, first]
        assert [[each["runs"] for each in model["replicas"]] for model in pair.runtime()["models"]] == [[1], [1, 1]]
    assert 'warmloop_replica_up{model="b",replica="1"} 1.0' in pair.http.get("/metrics").text

"""The status page in a real browser, at a phone's width and at a laptop's."""

import math
import re
import shutil
from contextlib import contextmanager

import psutil
import pytest
from selenium.webdriver import ActionChains, Keys

from engine.records.history import Step
from engine.records.weights import AdapterSpec
from engine.store import Run, Store
from tests.api.admin.browser import WIDTHS, Page, chromium
from tests.runtime.rig import workers_under
from tests.server import Server

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title=1>"
LONG_NAME = MARKUP + "W" * 150
KEYS = f"""
[users.root]
key = "tml-root"
admin = true
[users."{MARKUP}"]
key = "tml-ann"
[users.bob]
key = "tml-bob"
[users.cat]
key = "tml-cat"
[users.dan]
key = "tml-dan"
"""
MANY_RUNS = 2000
MANY_STEPS = 100_000
SPIKE = 61_234


def store_a_long_past(data_dir, model):
    """Gives cat many finished runs, of which the newest is long and has one spike, and dan one that has diverged."""

    def add_run(owner, name):
        session = store.sessions.add(owner, [], None, None, None)
        store.sessions.finish(session.id, "success", None)
        run = Run(
            id=f"{session.id}:train:0",
            session_id=session.id,
            owner=owner,
            base_model=model,
            spec=AdapterSpec(rank=8, seed=0),
            user_metadata={"name": name},
            closed=True,
        )
        store.runs.add(run)
        return run.id

    with Store.open(data_dir) as store, store.database.transaction():
        for number in range(1, MANY_RUNS):
            add_run("cat", f"old-{number}")
        long, wild = add_run("cat", "long"), add_run("dan", "wild")
        for step in range(1, MANY_STEPS + 1):
            store.history.add(long, Step(step=step, loss=9.0 if step == SPIKE else 1 + math.exp(-step / 5000)))
        for step, loss in enumerate([1e-45, 0.0, -1.0, None, 3e38], start=1):
            store.history.add(wild, Step(step=step, loss=loss, grad_norm=1 + step * 1e-10, diverged=True))


def train(client, model, name, learning_rate):
    """Returns a run of three steps on a datum of which half is masked, and its last loss for each weighted token."""
    import tinker

    inputs = {"target_tokens": [2, 3, 4, 5], "weights": [0.0, 0.0, 1.0, 1.0]}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints([1, 2, 3, 4]), loss_fn_inputs=inputs)]
    metadata = {"name": name, MARKUP: MARKUP}
    trainer = client.create_lora_training_client(base_model=model, rank=4, user_metadata=metadata).result()
    for _ in range(3):
        output = trainer.forward_backward(data, "cross_entropy").result()
        trainer.optim_step(tinker.AdamParams(learning_rate=learning_rate)).result()
    return trainer, -sum(output.loss_fn_outputs[0]["logprobs"].tolist()[2:]) / 2


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory, tiny_model):
    """A server on which ann, whose name is `MARKUP`, has a finished run with a checkpoint, and a live one."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "keys.toml").write_text(KEYS)
    flags = ["--api-keys-file", folder / "keys.toml", "--extra-model", shutil.copytree(tiny_model, folder / "other")]
    site = Server(folder, tiny_model, *flags, key="tml-root")
    store_a_long_past(site.data_dir, site.model)
    with site:
        with site.client("tml-ann") as client:
            finished, finished_loss = train(client, site.model, "finished early", 1e-2)
            site.checkpoint = finished.save_state("best").result().path
        with site.client("tml-ann") as client:
            site.live, live_loss = train(client, site.model, LONG_NAME, 1e-4)
            site.losses = {"finished early": finished_loss, LONG_NAME: live_loss}
            yield site


@pytest.fixture
def tab(browser, site):
    """The page, for a test that is too costly to run twice and therefore goes through the widths itself."""
    tab = Page(browser, site.url)
    yield tab
    assert tab.script_errors() == []


@pytest.fixture(params=WIDTHS)
def page(request, tab):
    tab.resize(request.param)
    return tab


@contextmanager
def paused(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def wait_for_curves(page, names):
    page.until(lambda: page.legend().keys() == {"Step", *names} and "\N{EN DASH}" not in page.legend().values())
    return {name: float(page.legend()[name]) for name in names}


def test_live_and_finished_runs_are_overlaid_with_axes_and_the_loss_of_weighted_tokens(site, page):
    page.open("tml-ann")
    assert wait_for_curves(page, site.losses) == pytest.approx(site.losses, rel=1e-3)
    assert page.column("#run-list", "State") == ["open", "finished"]
    listed = [float(loss) for loss in page.column("#run-list", "Loss")]
    assert listed == pytest.approx([site.losses[LONG_NAME], site.losses["finished early"]], rel=1e-3)
    labels = page.axis_labels("#curves")
    assert labels[:3] == ["1", "2", "3"] and len(labels) > 5
    assert min(listed) < float(labels[-1]) < 10 and float(labels[3]) < max(listed)

    page.choose("#quantity", "learning_rate")
    page.click("#logarithmic")
    assert wait_for_curves(page, site.losses) == {"finished early": 1e-2, LONG_NAME: 1e-4}
    page.click("#run-list input")
    assert page.has_focus("#run-list input:not(:checked)")
    page.browser.refresh()
    wait_for_curves(page, ["finished early"])
    page.choose("#quantity", "sampler_gap")
    assert "have no sampler" in page.text("#curves-hint")


def test_a_checkpoints_path_can_be_copied_by_its_owner_alone(site, page):
    page.open("tml-ann")
    page.click("#run-list tr:last-child .name")
    page.click("#checkpoints button")
    assert page.column("#checkpoints", "Step") == ["3"]
    assert page.overflowing() == []
    page.click("#details form button")
    page.type("#filter", Keys.CONTROL + "v")
    assert page.find("#filter").get_property("value") == site.checkpoint

    page.open("tml-root")
    page.type("#filter", site.checkpoint.split("/")[2])
    page.click("#run-list .name")
    assert "only the run's owner" in page.text("#checkpoints-note") and site.checkpoint not in page.text("main")


def test_a_long_list_is_searched_and_a_long_run_keeps_its_spike_and_zooms(page):
    page.open("tml-cat")
    assert wait_for_curves(page, ["long"]) == {"long": 1}
    assert (page.text("#runs-note"), page.legend()["Step"]) == ("50 of 2,000", "100,000")
    assert "8" in page.axis_labels("#curves")

    plot = page.find("#curves .u-over")
    ActionChains(page.browser, duration=0).click_and_hold(plot).move_by_offset(60, 0).release().perform()
    page.until(lambda: "100,000" not in page.axis_labels("#curves"))
    ActionChains(page.browser, duration=0).move_to_element(plot).perform()
    page.until(lambda: 50_000 < int(page.legend()["Step"].replace(",", "")) < 65_000)
    page.click("#zoom-out")
    page.until(lambda: "100,000" in page.axis_labels("#curves"))

    page.click("#more-rows")
    assert page.text("#runs-note") == "100 of 2,000"
    page.type("#filter", "name=old-1000")
    assert page.texts("#run-list .clamped") == ["old-1000"]


def test_a_run_that_has_diverged_is_marked_and_has_a_scale_whatever_its_values(page):
    page.open("tml-dan")
    assert wait_for_curves(page, ["wild"]) == {"wild": 3e38}
    assert page.texts("#run-list .badge") == ["finished", "diverged"]
    assert any("e+" in label for label in page.axis_labels("#curves"))
    page.click("#logarithmic")
    page.until(lambda: any("e-" in label for label in page.axis_labels("#curves")))
    page.click("#logarithmic")
    page.choose("#quantity", "grad_norm")
    page.until(lambda: "1.001" in page.axis_labels("#curves"))


def test_every_view_fits_its_window_shows_text_as_text_and_fetches_only_from_the_server(site, page):
    page.open("tml-ann")
    wait_for_curves(page, site.losses)
    assert page.texts("#run-list .clamped")[0] == LONG_NAME
    name, stop = page.box("#run-list .name"), page.box("#run-list .stop")
    assert 0 <= stop["left"] - name["right"] < 20 and name["top"] <= stop["top"] <= name["bottom"]
    assert page.overflowing() == []

    page.click("#run-list .name")
    assert MARKUP in page.texts("#details dt") and MARKUP in page.texts("#details dd")
    assert page.overflowing() == []
    page.click("#details form button")

    for view, table, column in [("usage", "#days", "User"), ("server", "#tenants", "Owner")]:
        page.click(f'a[href="#{view}"]')
        page.find(table)
        assert set(page.column(table, column)) == {MARKUP}
        page.until(lambda: not page.overflowing())
    assert "GiB" in page.text("#memory")
    assert page.browser.title == "warmloop" and not page.run("return document.images.length")
    fetched = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(address.startswith(f"{site.url}/") for address in fetched)


def test_every_label_of_the_diagram_is_explained(page):
    page.open("tml-bob", "server")
    page.find("#legend dd")
    labels = {label for text in page.texts("#diagram .edge text") for label in text.split()}
    legend = dict(zip(page.texts("#legend dt"), page.texts("#legend dd"), strict=True))
    assert labels == legend.keys() and "crashed or hung" in legend["C12"]
    assert not page.shown("#unload, #prewarm")


def test_another_model_can_be_chosen(page):
    page.open("tml-bob", "server")
    page.click("#models tr:last-child button")
    page.until(lambda: page.text("#model").endswith("/other"))
    assert page.text("#diagram .lit") == "COLD" and page.has_focus('#models [aria-pressed="true"]')


def test_speculation_shows_its_acceptance_and_its_tokens_for_each_pass(site, page):
    import tinker

    with site.client("tml-bob") as client:
        sampler = client.create_sampling_client(base_model=site.model).result()
        # A tiny model's greedy reply soon repeats itself, so drafts can be looked up in it.
        greedy = tinker.SamplingParams(max_tokens=200, temperature=0, stop=[])
        sampler.sample(tinker.ModelInput.from_ints([5, 6, 7]), 1, greedy).result()
    usage = site.status()["usage"]
    drafts, drafted, accepted = (usage[name]["lookup"] for name in ("drafts", "drafted_tokens", "accepted_tokens"))
    page.open("tml-bob", "server")
    page.find("#facts dd")
    facts = dict(zip(page.texts("#facts dt"), page.texts("#facts dd"), strict=True))
    percent, tokens = map(float, re.findall(r"[\d.]+", facts["Speculation (lookup)"]))
    assert percent == pytest.approx(100 * accepted / drafted, abs=0.51)
    assert tokens == pytest.approx((drafts + accepted) / drafts, abs=0.01)
    assert page.overflowing() == []


def test_a_sampler_that_reports_no_memory_as_vllm_does_shows_none(page):
    page.open("tml-bob", "server")
    shown = page.run(
        """return import("./page/throughput.js").then(({ showThroughput }) => {
          const usage = { device: "vllm", memory_bytes: 0, memory_limit_bytes: 0 };
          showThroughput({ model: "any", time: 0, tokens: { trained: 0, sampled: 0 }, usage });
          return document.getElementById("memory").textContent;
        })"""
    )
    assert shown == "\N{EN DASH}"


def test_signing_in_and_out_leaves_nothing_of_the_last_user(page):
    page.open(None)
    page.sign_in("tml-wrong")
    page.until(lambda: page.text("#problem") == "This key is not known.")
    page.sign_in("tml-ann")
    page.find("#run-list")
    page.click("#sign-out")
    page.find("#key")
    assert page.run("return sessionStorage.length") == 0
    assert "onerror" not in page.run("return document.body.textContent")


def test_stop_keeps_the_focus_in_its_row(site, page):
    with site.client("tml-bob") as client:
        client.create_lora_training_client(base_model=site.model, rank=1).result()
        page.open("tml-bob")
        page.confirm("#run-list .stop")
        page.until(lambda: page.column("#run-list", "State")[0] == "stopped")
    assert page.has_focus("#run-list tr:first-child *")
    assert page.text("#outcome-text").startswith("Stopped run") and page.is_in_view("#outcome")


def test_pruning_takes_one_users_ticked_items_once(site, page):
    with site.client("tml-bob") as client:
        trainers = [client.create_lora_training_client(base_model=site.model, rank=1).result() for _ in range(2)]
        kept, doomed = (trainer.save_state("last").result().path for trainer in trainers)
    page.open("tml-root", "usage")
    page.type("#older-than", "0")
    page.type("#prune-user", "bob")
    page.choose("#prune-checkpoints", "all")
    page.click("#preview")
    page.find("#plan")
    assert set(page.column("#plan", "Owner")) == {"bob"} and page.overflowing() == []

    page.click("#plan-all")
    page.click(f'#plan [title="{trainers[1].model_id}"]')
    [size] = page.column("#plan tr:has(:checked)", "Size")
    ActionChains(page.browser, duration=0).double_click(page.find("#remove")).perform()
    assert page.until(lambda: page.text("#outcome-text")) == f"Removed {size}."
    assert page.has_focus("#preview")
    assert page.run("return performance.getEntriesByName(`${location.origin}/api/v1/prune?`).length") == 1
    stored = site.http.get("/api/v1/checkpoints", headers={"X-API-Key": "tml-bob"}).raise_for_status().text
    assert kept in stored and doomed not in stored


def test_a_paused_server_is_noticed_wherever_the_page_is_scrolled_and_so_is_its_recovery(site, page):
    page.open("tml-cat")
    page.find("#run-list")
    page.run("scrollTo(0, document.body.scrollHeight)")
    with paused([psutil.Process(site.process.pid)]):
        # This only shortens the page's own timeouts, and makes it poll at once.
        page.run("window.timeout = AbortSignal.timeout; AbortSignal.timeout = () => timeout.call(AbortSignal, 100)")
        page.run("document.dispatchEvent(new Event('visibilitychange'))")
        page.until(lambda: "does not answer" in page.text("#problem"))
        assert page.run("return scrollY") > 500 and page.is_in_view("#problem")
        page.run("AbortSignal.timeout = timeout")
    page.until(lambda: not page.shown("#problem, .stale"))


def test_the_model_is_unloaded_and_prewarmed_and_a_request_says_why_it_waits(site, tab):
    tab.resize(WIDTHS[0])
    tab.open("tml-root", "server")
    tab.confirm("#unload")
    tab.until(lambda: tab.text("#diagram .lit") == "COLD")
    saved = site.live.save_state("later")
    with paused(tab.until(lambda: workers_under(site.process.pid))):
        for width in WIDTHS:
            tab.resize(width)
            tab.click('a[href="#runs"]')
            tab.until(lambda: tab.text(".waiting") == "Waits: the model is being loaded")
            tab.click('a[href="#server"]')
            tab.until(lambda: "the model is being loaded" in tab.column("#tenants", "Why it waits"))
            assert tab.shown("#prewarm") and tab.shown("#unload")
        tab.click("#prewarm")
    tab.until(lambda: "is loaded" in tab.text("#outcome-text"))
    saved.result()
    assert site.runtime()["pinned"]
    assert tab.until(lambda: tab.axis_labels("#throughput"))


def test_after_a_restart_the_curves_are_back_and_no_complaint_stays(site, tab):
    tab.open("tml-ann")
    tab.find("#run-list")
    site.kill()
    tab.confirm("#run-list .stop")
    tab.until(lambda: "does not answer" in tab.text("#outcome") and tab.shown("#problem"))
    site.start()
    tab.until(lambda: not tab.shown("#outcome, #problem"))
    for width in WIDTHS:
        tab.resize(width)
        tab.open("tml-ann")
        assert wait_for_curves(tab, site.losses) == pytest.approx(site.losses, rel=1e-3)

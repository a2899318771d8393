"""Training graphs come and go with the memory that is spare. The kernels run in Triton's interpreter."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from engine.records.training import AdamParams, Attach, OptimStep
from engine.records.wire import OpenTrainer
from engine.worker.batch.packed import Mode
from engine.worker.memory import training_graphs
from engine.worker.memory.budget import Cost
from engine.worker.model.graphs import GraphedDecoder, bucket_of
from engine.worker.model.stepwise import KEEP_ALL
from tests.tiny import save_tiny_model
from tests.worker.bits import same_bits
from tests.worker.families import NATIVE
from tests.worker.harness import train
from tests.worker.kernels.interpreter import kernel_rig
from tests.worker.memory.checks import check_graphs_on_demand_change_nothing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(scope="module")
def graphed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphed")
    model = save_tiny_model(folder / "model", "qwen3", **NATIVE["qwen3"] | {"num_key_value_heads": 1})
    return kernel_rig(model, folder, numerics="exact", micro_batch_tokens=128)


def test_a_pass_has_the_same_bits_without_a_graph_and_in_graphs_that_recompute_or_not(graphed, monkeypatch):
    tenant = graphed.tenant(steps=0)
    # On a GPU, earlier tests leave the rig like this.
    graphed.worker.trainer.free_memory()
    graphed.do(train(tenant[0], [3]))
    check_graphs_on_demand_change_nothing(graphed, tenant, 32, monkeypatch)


@pytest.mark.parametrize("has_grown", [False, True])
def test_only_a_pool_that_has_grown_gives_way_to_idle_prefixes_once_training_pauses(graphed, monkeypatch, has_grown):
    graphs = graphed.worker.trainer.passes.graphs
    monkeypatch.setitem(vars(graphed.worker.plan), "graph_bytes", graphs._pool_bytes - has_grown)
    graphs.note_turn(is_training=True)
    assert graphs.reclaimable_bytes(Cost.VERSIONS) == 0 < graphs.reclaimable_bytes(Cost.IDLE_SLOTS)
    assert graphs.reclaimable_bytes(Cost.TRAINING_GRAPHS) == graphs.device_bytes * has_grown
    for _ in range(training_graphs._STALE_TURNS + 1):
        graphs.note_turn(is_training=False)
    assert graphs.reclaimable_bytes(Cost.NOTHING) == graphs.device_bytes * has_grown


def test_a_larger_graph_needs_no_pass_outside_the_pool(graphed, monkeypatch):
    decoder, warm_ups = GraphedDecoder(graphed.worker.model.native, graphed.worker.device, 1), []
    monkeypatch.setattr("engine.worker.model.graphs.record", lambda run, backward, pool, warm: warm_ups.append(warm))
    for rows in (128, 256):
        decoder.capture_training(rows, KEEP_ALL)
    assert [each is not None for each in warm_ups] == [True, False]


def twin_outcome(rig, spec, saved, tokens):
    rig.do(Attach("twin", spec, saved))
    return rig.do(train("twin", [tokens])).logprobs, rig.worker.trainer.slots.get("twin").gradient.cpu()


def test_a_size_runs_in_a_larger_graph_until_the_padding_has_cost_a_capture(graphed, monkeypatch):
    (name, spec), graphs = graphed.tenant(), graphed.worker.trainer.passes.graphs
    saved, small = graphed.save(name, "optimizer"), bucket_of(Mode.TRAIN, 5)
    graphs.release()
    graphs._capture(4 * small, KEEP_ALL)
    monkeypatch.setitem(vars(graphed.worker.plan), "most_graph_tokens", 4 * small)
    monkeypatch.setattr(graphed.worker.model.native, "forward", lambda *_: pytest.fail("a pass ran without a graph"))

    padded = twin_outcome(graphed, spec, saved, 5)
    assert list(graphs._captured) == [4 * small]
    own = twin_outcome(graphed, spec, saved, 5)
    assert list(graphs._captured) == [4 * small, small]

    for found, expected in zip(padded, own, strict=True):
        same_bits(found, expected)
    graphs.release()
    graphs.capture_small_sizes()


def test_the_pass_that_first_needs_a_graph_is_not_charged_for_its_capture(graphed, monkeypatch):
    (name, _), worker, graphs = graphed.tenant(steps=0), graphed.worker, graphed.worker.trainer.passes.graphs
    capture = Mock(wraps=worker.model.graphs.capture_training)
    monkeypatch.setattr(worker.model.graphs, "capture_training", capture)
    # This clock stands still, but for a second in each capture.
    monkeypatch.setattr("engine.worker.device.time", SimpleNamespace(perf_counter=lambda: capture.call_count))
    monkeypatch.setattr(worker.device, "_last_done", 0)
    graphs.release()
    monkeypatch.setattr(graphs, "_patience", 0)
    worker.schedule.take_device_s(name)
    graphed.do(train(name, [5]))
    assert capture.call_count == 1 and worker.schedule.take_device_s(name) == 0
    graphs.release()
    graphs.capture_small_sizes()


def test_a_graph_that_runs_out_of_memory_pages_nobody_out_and_later_ones_get_less_room(graphed, monkeypatch):
    (name, spec), worker, graphs = graphed.tenant(steps=0), graphed.worker, graphed.worker.trainer.passes.graphs
    saved, backward = graphed.save(name, "optimizer"), worker.model.head.backward
    before = twin_outcome(graphed, spec, saved, 5)
    room_bytes = graphs.room_bytes(0)

    def backward_that_fails_beside_graphs(*arguments):
        result = backward(*arguments)
        if graphs.device_bytes:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(worker.trainer.passes.correction, "trusted_share", 1.0)
    monkeypatch.setattr(worker.model.head, "backward", backward_that_fails_beside_graphs)
    for found, expected in zip(twin_outcome(graphed, spec, saved, 5), before, strict=True):
        same_bits(found, expected)
    assert name in worker.trainer.slots.resident and graphs.room_bytes(0) < 0.9 * room_bytes
    graphs.capture_small_sizes()


def test_the_trainer_opens_without_graphs_if_their_capture_runs_out_of_memory(graphed, monkeypatch):
    graphs = graphed.worker.trainer.passes.graphs
    graphs.release()
    with monkeypatch.context() as patch:
        patch.setattr("engine.worker.model.graphs.record", Mock(side_effect=torch.OutOfMemoryError))
        graphed.do(OpenTrainer())
    assert not graphs.device_bytes
    graphed.do(OpenTrainer())
    assert graphs.device_bytes


def test_a_growing_pool_makes_room_for_its_gaps_and_for_memory_that_is_missing(graphed, monkeypatch):
    (name, _), graphs = graphed.tenant(steps=0), graphed.worker.trainer.passes.graphs
    graphs.release()
    monkeypatch.setattr(graphs, "_missing_bytes", 1000)
    monkeypatch.setattr(graphs, "_suitable_passes", graphs._patience)
    monkeypatch.setattr(graphed.worker.budget, "make_room", make_room := Mock(wraps=graphed.worker.budget.make_room))

    graphed.do(train(name, [5]))

    asked = [call.args[0] for call in make_room.call_args_list if graphs in call.args]
    assert asked == [graphs.device_bytes] and asked[0] > graphs._pool_bytes + 1000


def test_graphs_that_are_taken_back_before_they_have_paid_return_later_each_time(graphed):
    (name, _), graphs, waits = graphed.tenant(steps=0), graphed.worker.trainer.passes.graphs, []
    graphs.release()
    graphs._patience = training_graphs._PATIENCE
    for further_passes in (0, training_graphs._PASSES_THAT_PAY - 1, 0):
        waits.append(0)
        while not graphs.device_bytes:
            graphed.do(train(name, [2]))
            waits[-1] += 1
        for _ in range(further_passes):
            graphed.do(train(name, [2]))
        graphs.release()
    graphs.capture_small_sizes()
    assert waits == [3, 5, 3]


def test_the_planned_graphs_outlast_idle_tenants(graphed):
    worker, graphs = graphed.worker, graphed.worker.trainer.passes.graphs
    graphed.do(OptimStep(graphed.tenant(steps=0)[0], AdamParams()))
    beside_tenants = worker.budget.available_bytes(Cost.IDLE_SLOTS, graphs)
    assert worker.trainer.slots.resident and worker.budget.make_room(beside_tenants, Cost.IDLE_SLOTS)
    assert graphs.device_bytes and not worker.trainer.slots.resident

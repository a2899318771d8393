"""Checks that a shortage of memory changes no bit, for a rig on a CPU or on a GPU."""

from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from engine.records.training import AdamParams, Attach, Detach, DimuonParams, OptimStep
from engine.worker.batch.packed import Mode
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost
from engine.worker.model.stepwise import Recompute
from tests.worker.bits import same_bits
from tests.worker.harness import train


def check_offloading_changes_nothing(rig, tenant, monkeypatch):
    """One twin has room for its slot. The other has too little, from its loading to its last save."""
    (name, spec), worker, outcomes = tenant, rig.worker, []
    slots, saved = worker.trainer.slots, rig.save(name, "optimizer")
    # The third of these needs a trial, and the fourth fails it.
    steps = [AdamParams(1e-3, grad_clip_norm=0.1), AdamParams(1e-3, weight_decay=0.1), AdamParams(1e-4, eps=1e-18)]
    steps.append(AdamParams(1e30, weight_decay=1e30))
    for is_short in (False, True):
        with monkeypatch.context() as patch:
            worker.trainer.free_memory()
            if is_short:
                spare_bytes = worker.budget.free_bytes - slots.size_of(name) * 9 // 10
                patch.setattr(worker.budget, "capacity_bytes", worker.budget.capacity_bytes - spare_bytes)
            rig.do(Attach("twin", spec, saved))
            found = []
            for seed, params in enumerate(steps):
                found += [rig.do(train("twin", [9, 14], seed=seed + 10 * part)).logprobs for part in range(2)]
                if seed == 1:
                    worker.trainer.free_memory()
                    rig.do(Attach("twin", spec, rig.save("twin")))
                    worker.trainer.free_memory()
                stepped = rig.do(OptimStep("twin", params))
                found.append(np.float32([stepped.step, stepped.grad_norm, stepped.overflows]))
                assert slots.resident["twin"].is_offloaded == is_short
            assert stepped.overflows
            rig.do(train("twin", [11]), OptimStep("twin", DimuonParams(1e-3)), train("twin", [12]))
            files = sorted(Path(rig.save("twin").folder).glob("*.safetensors"))
            tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
            outcomes.append([*found, *(tensors[key].float().reshape(-1) for key in sorted(tensors))])
            rig.do(Detach("twin"))
    for found, expected in zip(*outcomes, strict=True):
        same_bits(found, expected)


def check_graphs_on_demand_change_nothing(rig, tenant, tokens, monkeypatch):
    """The same pass runs twice without a graph, in one that recomputes, and then in one that has room not to."""
    (name, spec), worker, outcomes, kinds = tenant, rig.worker, [], []
    graphs, budget, saved = worker.trainer.passes.graphs, worker.budget, rig.save(name, "optimizer")
    activations = Activations.of(worker.model)
    recompute = Recompute(activations.layers - 1)
    graphs.capture_small_sizes()
    budget.make_room(float("inf"), Cost.IDLE_SLOTS)
    assert tokens <= worker.plan.graph_tokens and not worker.model.graphs.most_rows(Mode.TRAIN)
    graphs._patience = 2
    for attempt in range(4):
        rig.do(Attach("twin", spec, saved))
        with monkeypatch.context() as patch:
            if attempt < 3:
                patch.setattr(graphs, "room_bytes", lambda _: tokens * activations.token_bytes(recompute))
            logprobs = rig.do(train("twin", [tokens - 3])).logprobs
        outcomes.append((logprobs, worker.trainer.slots.get("twin").gradient.cpu()))
        kinds.append(graphs._captured[tokens].layers if graphs._captured else None)
    assert kinds == [None, None, recompute.layers, 0], kinds
    for outcome in outcomes[1:]:
        for found, expected in zip(outcome, outcomes[0], strict=True):
            same_bits(found, expected)
    rig.do(Detach("twin"))
    graphs.release()
    graphs.capture_small_sizes()

"""No field of the SDK's requests is taken and ignored. The fields are read from the SDK, so a new one fails here."""

import importlib
import json
import pkgutil
import typing
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from engine.api.common.bodies import Body, parse_json
from engine.api.tinker import steps
from engine.api.tinker.batches import forward_backward
from engine.api.tinker.protobuf import messages
from engine.api.tinker.samples import SampleRequest
from engine.api.tinker.training import Lora
from engine.records.errors import UserError
from tests.api.routes import route_table
from tests.api.wire import MODEL, batch_request, policy_datum, sample_request

pytestmark = pytest.mark.slow

NUMBERED = {"model_id": "run", "seq_id": 1}
ADDRESSES = {"type", "model_id", "seq_id", "sampling_session_id"}  # read before a request is checked
ACCESS = SimpleNamespace(readable_checkpoint=lambda path: SimpleNamespace(path=path))


def step(kind):
    return lambda body: parse_json(json.dumps(NUMBERED | body).encode(), kind).checked(ACCESS)


def sample(body):
    request = sample_request(params={"seed": 0}, prompt_logprobs=True) | body
    return parse_json(json.dumps(request).encode(), SampleRequest).checked(MODEL, 10)


# For each type: what the server makes of some fields, and for each of its fields a value that matters.
COMMANDS = {
    "SampleRequest": (
        sample,
        {
            "num_samples": 2,
            "prompt": {"chunks": [{"tokens": [1]}]},
            "sampling_params": {"seed": 1},
            "base_model": "another",
            "model_path": "tinker://another",
            "prompt_logprobs": False,
            "prompt_logprobs_last_n": 1,
            "topk_prompt_logprobs": 1,
            "topk_sample_logprobs": 1,
            "target_prompt_logprobs": {"data": [1, 2], "dtype": "int64", "shape": [2, 1]},
            "prompt_alt_tokens_k": 1,
            "record_stability_info": True,
        },
    ),
    "SamplingParams": (
        lambda body: sample({"sampling_params": {"seed": 1} | body}),
        {"max_tokens": 1, "seed": 0, "stop": [], "temperature": 0, "top_k": 1, "top_p": 0.5},
    ),
    "LoraConfig": (
        lambda body: parse_json(json.dumps({"rank": 1, "seed": 1} | body).encode(), Lora).checked(),
        {"rank": 0, "seed": 0, "train_attn": False, "train_mlp": False, "train_unembed": False},
    ),
    "AdamParams": (
        lambda body: step(steps.Optimize)({"adam_params": body}),
        {"learning_rate": 0, "beta1": 0, "beta2": 0, "eps": 0, "weight_decay": 1, "grad_clip_norm": 1},
    ),
    "DimuonParams": (
        lambda body: step(steps.Optimize)({"optimizer_params": {"type": "dimuon", "learning_rate": 1} | body}),
        {"learning_rate": 0, "beta1": 0, "grad_clip_norm": 1},
    ),
    "SaveWeightsRequest": (
        lambda body: step(steps.SaveState)({"path": "a"} | body),
        {"path": "b", "ttl_seconds": 60, "overwrite": True, "user_metadata": {"a": "b"}},
    ),
    "SaveWeightsForSamplerRequest": (
        lambda body: step(steps.SaveForSampler)({"path": "a"} | body),
        {"path": "b", "ttl_seconds": 60, "user_metadata": {"a": "b"}, "sampling_session_seq_id": 0, "kind": "inflight"},
    ),
    "SaveWeightsExternalRequest": (
        lambda body: step(steps.SaveExternal)({"path": "a"} | body),
        {"path": "b", "ttl_seconds": 60, "age_encryption_recipients": ["a"]},
    ),
}

# Requests that the SDK does not send under this server's config, that change nothing, or whose routes are refused.
UNREAD = {
    "ClientConfigRequest",
    "CreateCustomLossRequest",
    "FuturesRetrieveRequest",
    "GetBillingUsageRequest",
    "GetCurrentCheckpointStorageUsageRequest",
    "JoinSamplingSessionRequest",
    "TelemetrySendRequest",
    "UnloadModelRequest",
}


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation}
    return {model for argument in typing.get_args(annotation) for model in models_in(argument)}


def with_parts(model):
    parts = {part for field in model.model_fields.values() for part in models_in(field.annotation)} - {model}
    return {model}.union(*map(with_parts, parts))


@pytest.fixture(scope="module")
def sdk_types():
    """The SDK's JSON requests and their parts, by name."""
    from tinker import types

    modules = [importlib.import_module(f"tinker.types.{found.name}") for found in pkgutil.iter_modules(types.__path__)]
    requests = {kind for module in modules for name, kind in vars(module).items() if name.endswith("Request")}
    read = [kind for kind in requests if issubclass(kind, BaseModel) and kind.__name__ not in UNREAD]
    return {part.__name__: part for kind in [*read, types.DimuonParams] for part in with_parts(kind)}


@pytest.mark.parametrize("kind", COMMANDS)
def test_each_field_changes_the_command_or_is_refused_by_name(sdk_types, kind):
    checked, values = COMMANDS[kind]
    assert set(sdk_types[kind].model_fields) - ADDRESSES == set(values)
    for name, value in values.items():
        try:
            assert repr(checked({name: value})) != repr(checked({})), name
        except UserError as error:
            assert name in str(error)


def test_no_field_that_is_on_by_default_is_unknown(sdk_types):
    """The server takes an unknown field that is off. That changes nothing only if off is its default."""
    route_table()  # which imports every body
    known = {name for body in subclasses(Body) if ".tinker." in body.__module__ for name in body.model_fields}
    on_by_default = {
        (kind, name)
        for kind, model in sdk_types.items()
        for name, field in model.model_fields.items()
        if not field.is_required() and field.get_default(call_default_factory=True)
    }
    assert ("LoraConfig", "train_mlp") in on_by_default
    assert not {(kind, name) for kind, name in on_by_default if name not in known}


def test_each_field_of_a_protobuf_batch_changes_the_command_or_is_refused_by_name():
    def checked(one=None, **fields):
        return repr(forward_backward(batch_request(one or policy_datum(), **{"loss_fn": "ppo"} | fields), MODEL))

    with_heads = policy_datum()
    with_heads.head_loss_fn_inputs["value"].SetInParent()
    changes = {
        "model_id": {"model_id": "another"},
        "loss_fn": {"loss_fn": "cispo"},
        "loss_fn_config": {"loss_fn_config": {"clip_low_threshold": 0}},
        "loss_fn_config_v2": {"loss_fn_config_v2": {"clip_low_threshold": {"number": 0}}},
        "forward_only": {"forward_only": True},
        "head_losses": {"head_losses": {"value": {}}},
        "model_input": {"one": policy_datum(tokens=[3, 2, 1])},
        "loss_fn_inputs": {"one": policy_datum(advantages=[0.0] * 3)},
        "head_loss_fn_inputs": {"one": with_heads},
    }
    fields = {
        field.name for kind in (messages.ForwardBackwardRequest, messages.Datum) for field in kind.DESCRIPTOR.fields
    }
    # Spans say where tokens came from, which only stable_reinforce reads: see test_provenance.py.
    assert fields - {"seq_id", "data", "model_input_spans", "loss_fn_input_spans"} == set(changes)
    for name, change in changes.items():
        try:
            assert checked(**change) != checked(), name
        except UserError as error:
            assert name in str(error)

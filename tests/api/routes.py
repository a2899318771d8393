"""A right request for every route, about one user's things. Tests send them as someone else, or spoil them first."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from fastapi.routing import iter_route_contexts

from engine.api.app import create_app
from engine.api.common.keys import Keys
from engine.api.common.settings import ApiSettings
from tests.api.wire import batch_request, datum, sample_request

KEYS = {"ada": "tml-secret-ada", "bob": "tml-secret-bob", "root": "tml-secret-root"}
API = "/api/v1"
OAI = "/oai/api/v1"
ANTHROPIC = "/anthropic/api/v1"
CHECKPOINT = API + "/training_runs/{run_id}/checkpoints/{kind}/{name}"


def route_table():
    app = create_app(SimpleNamespace(settings=ApiSettings()), Keys(None))
    return {(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods}


class Call(NamedTuple):
    method: str
    path: str  # as in the route table
    body: Any = None  # bytes, or what becomes JSON


def result(server, path, body):
    """Posts a request that has a future, and returns its id and the reply that holds its result."""
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    request = {"request_id": server.http.post(API + path, **content).raise_for_status().json()["request_id"]}
    while (reply := server.http.post(f"{API}/retrieve_future", json=request)).status_code == 408:
        pass
    return request["request_id"], reply.raise_for_status()


@dataclass
class Things:
    server: Any
    session: str
    run: str = ""
    path: str = ""
    sampler: str = ""
    request: str = ""
    last_number: int = 0

    @classmethod
    @contextmanager
    def made_on(cls, server):
        opened = server.http.post(f"{API}/create_session", json={"sdk_version": "test"})
        things = cls(server, opened.raise_for_status().json()["session_id"])
        things.run = result(server, "/create_model", things.new_run(lora_config={"rank": 2}))[1].json()["model_id"]
        things.request, saved = result(server, "/save_weights_for_sampler", things.numbered(path="saved"))
        things.path = saved.json()["path"]
        sampler = server.http.post(f"{API}/create_sampling_session", json=things.new_sampler(model_path=things.path))
        things.sampler = sampler.json()["sampling_session_id"]
        yield things
        things.send(Call("POST", API + "/sessions/{session_id}/finish", {"reason": {"type": "success"}}))

    def number(self):
        self.last_number += 1
        return self.last_number

    def numbered(self, **fields):
        return {"model_id": self.run, "seq_id": self.number(), **fields}

    def new_run(self, **fields):
        return {"session_id": self.session, "model_seq_id": self.number(), "base_model": "tiny", **fields}

    def new_sampler(self, **fields):
        return {"session_id": self.session, "sampling_session_seq_id": self.number(), **fields}

    def batch(self):
        return batch_request(datum(), **self.numbered()).SerializeToString(deterministic=True)

    def sample(self, **fields):
        return sample_request(sampling_session_id=self.sampler, seq_id=self.number(), **fields)

    def send(self, call, user="ada", **options):
        """As `user`, or with no key for None."""
        names = {"session_id": self.session, "run_id": self.run, "sampler_id": self.sampler}
        names |= {
            "kind": "sampler_weights",
            "name": "saved",
            "report": "x",
            "file": "adapter_config.json",
            "response_id": "x",
            "rollout_id": "x",
            "secret": "x",
            "model": self.path,
        }
        url = call.path.replace(":path", "").format(**names)
        options |= {"content": call.body} if isinstance(call.body, bytes) else {"json": call.body}
        headers = {"X-API-Key": KEYS.get(user, user or "")} | options.pop("headers", {})
        return self.server.http.request(call.method, url, headers=headers, **options)

    def calls_on_checkpoint(self):
        """Those that only read it, and do not name anything else of its owner's."""
        chat = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]}]
        return [
            Call("POST", f"{API}/weights_info", {"tinker_path": self.path}),
            Call("POST", f"{API}/copy_weights", {"source_path": self.path, "ttl_seconds": 60}),
            Call("GET", f"{CHECKPOINT}/external_weights_urls"),
            Call("GET", f"{CHECKPOINT}/archive"),
            Call("GET", f"{CHECKPOINT}/export"),
            Call("GET", CHECKPOINT + "/export/{file}"),
            Call("GET", OAI + "/models/{model:path}"),
            Call("POST", f"{OAI}/completions", {"model": self.path, "prompt": "a", "max_tokens": 1, "stop": ["b"]}),
            Call("POST", f"{OAI}/responses", {"model": self.path, "input": items, "max_output_tokens": 1}),
            Call("POST", f"{OAI}/responses/input_tokens", {"model": self.path, "input": "hi"}),
            Call("POST", f"{OAI}/chat/completions", {"model": self.path, "messages": chat, "max_tokens": 1}),
            Call("GET", ANTHROPIC + "/models/{model:path}"),
            Call("POST", f"{ANTHROPIC}/messages", {"model": self.path, "messages": chat, "max_tokens": 1}),
            Call("POST", f"{ANTHROPIC}/messages/count_tokens", {"model": self.path, "messages": chat}),
        ]

    def calls_loading(self, path):
        return [
            Call("POST", f"{API}/create_sampling_session", self.new_sampler(model_path=path)),
            Call("POST", f"{API}/load_weights", self.new_run(path=path, optimizer=False)),
        ]

    def calls_on_things(self):
        """In an order in which all succeed for the owner."""
        targets = {"data": [1, 2], "dtype": "int64", "shape": [2, 1]}
        return [
            *self.calls_on_checkpoint(),
            *self.calls_loading(self.path),
            Call("POST", f"{API}/session_heartbeat", {"session_id": self.session}),
            Call("POST", f"{API}/create_model", self.new_run(lora_config={"rank": 1, "seed": 1})),
            Call("POST", f"{API}/get_info", {"model_id": self.run}),
            Call("POST", f"{API}/forward_backward", self.batch()),
            Call("POST", f"{API}/optim_step", self.numbered(adam_params={"learning_rate": 0.1})),
            Call("POST", f"{API}/save_weights", self.numbered(path="a", user_metadata={"a": "b"})),
            Call("POST", f"{API}/save_weights_for_sampler", self.numbered(sampling_session_seq_id=0)),
            Call("POST", f"{API}/save_weights_external", self.numbered(path="a", ttl_seconds=60)),
            Call("POST", f"{API}/load_weights", self.numbered(path=self.path, optimizer=False)),
            Call("POST", f"{API}/asample", self.sample(target_prompt_logprobs=targets)),
            Call("POST", f"{API}/retrieve_future", {"request_id": self.request}),
            Call("GET", API + "/samplers/{sampler_id}"),
            Call("GET", API + "/sessions/{session_id}"),
            Call("PUT", API + "/sessions/{session_id}/project", {"project_id": "p"}),
            Call("GET", API + "/training_runs/{run_id}"),
            Call("GET", API + "/training_runs/{run_id}/checkpoints"),
            Call("POST", f"{CHECKPOINT}/publish"),
            Call("DELETE", f"{CHECKPOINT}/publish"),
            Call("PUT", f"{CHECKPOINT}/ttl", {"ttl_seconds": 60}),
            Call("DELETE", CHECKPOINT),
            Call("POST", API + "/sessions/{session_id}/finish", {"reason": {"type": "success"}, "detail": "done"}),
        ]

    def calls_of_anyone(self):
        """Those that answer every user, each about their own things or about none."""
        search = {"owner": {"type": "accessible"}, "limit": 200, "user_metadata": {}}
        return [
            *(Call("GET", f"{API}/{name}") for name in ("sessions", "training_runs", "checkpoints")),
            *(Call("GET", f"{API}/{name}") for name in ("get_server_capabilities", "runtime", "status")),
            *(Call("POST", f"{API}/{name}") for name in ("client/config", "client/dynamic_config", "telemetry")),
            *(Call("POST", f"{API}/{name}/search", search) for name in ("sessions", "checkpoints")),
            Call("POST", f"{API}/create_session", {"sdk_version": "test", "tags": ["a"], "user_metadata": {"a": 1}}),
            Call("POST", f"{API}/cancel_future", {"request_id": self.request}),
            *(Call("GET", f"{API}/{name}") for name in ("runs", "usage", "billing/usage/checkpoints/current")),
            *(Call("GET", f"{prefix}/models") for prefix in (OAI, ANTHROPIC)),
            Call("GET", "/metrics"),
        ]

    def stored(self):
        """All that the owner can see of what is stored."""
        listings = ("sessions", "training_runs", "checkpoints", f"sessions/{self.session}")
        return [self.server.http.get(f"{API}/{name}").raise_for_status().json() for name in listings]

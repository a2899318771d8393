"""Measures what strict tools cost agents that sample through Chat Completions."""

import string
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import numpy as np
import tinker

from engine.bench.laps import Loop, run_laps
from engine.bench.report import Figure
from engine.bench.rig import Rig
from engine.bench.target import KEYS, TargetServer
from engine.bench.workloads.tenants import sampling_loop

_FREE = "tools that are not strict"


def tools(rig: Rig) -> Iterator[Figure]:
    adapters = rig.preset.decode.adapters
    yield run_laps(rig, partial(_agents, False), adapters, lap_s=0).figure("tools", _FREE)
    yield run_laps(rig, partial(_agents, True), adapters, lap_s=0).figure("tools", "strict tools", (_FREE,))


def _agents(strict: bool, target: TargetServer, service: tinker.ServiceClient, index: int) -> Loop:
    """Returns a loop in which each of one adapter's agents asks for one reply, as long as those of `decode`."""
    shape = target.preset.decode
    path = target.create(service, shape.rank).save_weights_for_sampler("agents").result().path
    http = httpx.Client(headers={"Authorization": f"Bearer {KEYS[target.user]}"}, timeout=None, trust_env=False)
    random = np.random.default_rng([index, strict])
    # No reply may end early: a strict one must make a call that is too long to finish, and the others ignore EOS.
    options = {"tool_choice": "required"} if strict else {"ignore_eos": True}
    body = {"model": path, "tools": [_edit_tool(strict, edits=shape.new_tokens)], **options}

    def ask(new_tokens: int, task: str) -> int:
        request = body | {"messages": [{"role": "user", "content": task}], "max_tokens": new_tokens}
        response = http.post(f"{target.url}/oai/api/v1/chat/completions", json=request)
        return int(response.raise_for_status().json()["usage"]["completion_tokens"])

    def step(new_tokens: int) -> int:
        letters = random.choice(list(string.ascii_lowercase), (shape.sequences // shape.adapters, shape.prompt_tokens))
        with ThreadPoolExecutor(len(letters)) as threads:
            return sum(threads.map(partial(ask, new_tokens), map("".join, letters)))

    return sampling_loop(step, shape.new_tokens)


def _edit_tool(strict: bool, edits: int) -> dict[str, Any]:
    edit = _record(action={"enum": ["insert", "replace"]}, line={"type": "integer"}, text={"type": "string"})
    parameters = _record(edits={"type": "array", "items": edit, "minItems": edits})
    return {"type": "function", "function": {"name": "edit", "parameters": parameters, "strict": strict}}


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

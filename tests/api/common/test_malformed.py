"""Whatever is sent: no 500 and no hang, and a request that is refused changes nothing."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.api.routes import API, Call, Things, route_table

pytestmark = pytest.mark.slow

ODD_VALUES = [None, True, -1, 0, 2**63, -(10**30), 1e39, float("nan"), "", "\0", "\ud800", "../..", [], [[]], {"a": 1}]
JSON = st.recursive(
    st.sampled_from(ODD_VALUES) | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)
# These would succeed whatever their body, and end what the other calls need.
ENDINGS = ("/publish", "/finish", "/{name}", "/unload", "/prewarm")
PROPERTY = settings(max_examples=150, suppress_health_check=list(HealthCheck))


def places(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from places(child, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    value = copy.copy(value)
    value[path[0]] = replaced(value[path[0]], path[1:], new)
    return value


def json_calls(things):
    calls = things.calls_on_things() + things.calls_of_anyone()
    return [call for call in calls if isinstance(call.body, dict)]


def is_refused(things, call, **options):
    reply = things.send(call, timeout=60, **options)
    assert reply.status_code < 500, (call, reply.text)
    if reply.is_success and '"request_id"' in reply.text:
        poll = Call("POST", f"{API}/retrieve_future", {"request_id": reply.json()["request_id"]})
        while (reply := things.send(poll)).status_code == 408:
            pass
        assert reply.status_code < 500 and b'"category":"server"' not in reply.content, (call, reply.text)
        return b'"category":"user"' in reply.content
    return not reply.is_success


def check(things, call, **options):
    before = things.stored()
    if is_refused(things, call, **options):
        assert things.stored() == before, call


def test_every_field_of_every_route_survives_every_odd_value(things):
    fields = [(n, place) for n, call in enumerate(json_calls(things)) for place in places(call.body)]
    for n, place in fields:
        for value in ODD_VALUES:
            call = json_calls(things)[n]
            if not call.path.endswith("/finish") or place != ("detail",):
                is_refused(things, call._replace(body=json.dumps(replaced(call.body, place, value)).encode()))
    assert "Traceback" not in things.server.log.read_text()


@PROPERTY
@given(data=st.data(), value=JSON)
def test_any_json_in_any_field(things, data, value):
    calls = [call for call in json_calls(things) if not call.path.endswith(ENDINGS)]
    call = calls[data.draw(st.integers(0, len(calls) - 1))]
    place = data.draw(st.sampled_from(list(places(call.body))))
    check(things, call._replace(body=json.dumps(replaced(call.body, place, value)).encode()))


@PROPERTY
@given(changes=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damage_to_a_protobuf_batch(things, changes):
    body = bytearray(things.batch())
    for place, value in changes:
        body[-1 - place % len(body)] = value
    is_refused(things, Call("POST", f"{API}/forward_backward", bytes(body)))


@settings(PROPERTY, max_examples=6)
@given(body=st.binary(max_size=40) | JSON.map(lambda value: json.dumps(value).encode()), text=st.text(max_size=8))
def test_any_body_query_and_path_on_every_route(things, body, text):
    before, query = things.stored(), {"limit": text, "offset": "9" * 30, "expires": text}
    odd = Things(things.server, *["%00%ff" + text.encode().hex()] * 4)
    for method, path in sorted(route_table()):
        is_refused(odd, Call(method, path, body))
        if not path.endswith(ENDINGS):
            is_refused(things, Call(method, path, body), params=query)
    assert things.stored() == before

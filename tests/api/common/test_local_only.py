"""A server without keys serves this machine's programs, and no web page."""

import pytest

ROUTES = [("GET", "/"), ("GET", "/api/v1/status"), ("POST", "/api/v1/asample"), ("GET", "/oai/api/v1/models")]
FOREIGN = [
    {"Host": "site.example:8000"},
    {"Host": "site.example:8000", "Origin": "http://site.example:8000"},
    {"Host": "localhost.site.example"},
    {"Host": "127.0.0.1.site.example"},
    {"Host": "[::1"},
    {"Origin": "https://site.example"},
    {"Origin": "http://192.0.2.1:8000"},
    {"Origin": "http://localhost.site.example"},
    {"Origin": "null"},
]
LOCAL = [
    {},
    {"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"},
    {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
    {"Host": "warmloop.localhost."},
    {"Host": "192.0.2.1:9000", "Origin": "http://192.0.2.1:9000"},  # a forwarded port
    {"Origin": "http://127.0.0.1:3000"},
]


@pytest.mark.parametrize("headers", FOREIGN)
def test_a_foreign_host_or_origin_is_refused_on_every_kind_of_route(server, headers):
    for method, route in ROUTES:
        reply = server.http.request(method, route, headers=headers)
        assert reply.status_code == 403 and "--api-keys-file" in reply.text


@pytest.mark.parametrize("headers", LOCAL)
def test_local_names_and_addresses_are_served(server, headers):
    assert server.http.get("/api/v1/status", headers=headers).status_code == 200


def test_a_server_with_keys_answers_under_any_name(keyed_server):
    headers = {"Host": "warmloop.example", "Origin": "https://warmloop.example"}
    assert keyed_server.http.get("/api/v1/status", headers=headers).status_code == 200

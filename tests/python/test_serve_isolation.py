"""What one client of a server can learn of another, and who may call at all."""

import json

import pytest
from served import Server

SECRET = [{"role": "user", "content": "The spare key lies under the third stair. " * 3}]
ROUTES = {
    "/v1/chat/completions": (
        {"messages": SECRET},
        lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    ),
    "/v1/messages": ({"messages": SECRET}, lambda usage: usage["cache_read_input_tokens"]),
    "/v1/responses": ({"input": SECRET}, lambda usage: usage["input_tokens_details"]["cached_tokens"]),
}


def is_cached(server, key, route="/v1/chat/completions", **fields):
    body, cached_tokens = ROUTES[route]
    limit = {"max_output_tokens" if "responses" in route else "max_tokens": 1}
    header = {"x-api-key": key} if "messages" in route else {"Authorization": f"Bearer {key}"}
    reply = server.call(route, body | limit | fields, header)
    assert reply.status == 200, reply.text
    return cached_tokens(json.loads(reply.text)["usage"]) > 0


def test_a_key_shares_the_prefix_cache_across_routes_and_with_no_other(forerun, tiny):
    with Server(forerun, tiny, "--api-key", *ROUTES) as server:
        for key in ROUTES:
            assert not is_cached(server, key, key)
            assert all(is_cached(server, key, route) for route in ROUTES)


@pytest.mark.parametrize("route", ROUTES)
def test_a_salt_separates_requests_and_never_joins_keys(forerun, tiny, route):
    scopes = [("a", None), ("a", "0"), ("a", "1"), ("a", "b"), ("ab", None), ("ab", "0"), ("ab", "b")]
    with Server(forerun, tiny, "--api-key", "a", "ab") as server:
        for expected in (False, True):
            hits = [is_cached(server, key, route, cache_salt=salt) for key, salt in scopes]
            assert hits == [expected] * len(scopes)


def test_salts_hold_in_a_file_of_requests(forerun, tiny):
    requests = [{"messages": SECRET, "max_tokens": 1, "cache_salt": salt} for salt in "aba"]
    answers = forerun.answers(tiny, requests, "--max-batch", 1)
    assert [answer["stats"]["cached_tokens"] > 0 for answer in answers] == [False, False, True]


def status_for(server, host, path="/v1/models"):
    return server.call(path, headers={"Host": host, "x-api-key": "k"}).status


def test_a_loopback_server_without_a_key_answers_only_its_own_names(forerun, tiny):
    with Server(forerun, tiny, "--allowed-hosts", "Proxy.test") as server:
        for host in (
            "localhost",
            "LOCALHOST.:1",
            "a.localhost",
            "127.0.0.2:80",
            "[::1]:8000",
            "proxy.test:443",
        ):
            assert status_for(server, host) == 200, host
        for host in (
            "other.test",
            "localhost.other.test",
            "127.0.0.1.other.test",
            "a.proxy.test",
            "alocalhost",
        ):
            assert {status_for(server, host, path) for path in ("/v1/models", "/", "/metrics")} == {403}, host
        assert "--allowed-hosts" in server.call("/tokenize", {"prompt": "a"}, {"Host": "other.test"}).text


@pytest.mark.parametrize("flags", [["--api-key", "k"], ["--allowed-hosts", "*"]])
def test_a_key_or_a_star_allows_any_name(forerun, tiny, flags):
    with Server(forerun, tiny, *flags) as server:
        assert status_for(server, "other.test") == 200

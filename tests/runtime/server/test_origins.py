"""Who may use a server that listens on this machine alone."""

import pytest
import requests

BODY = {"prompt": "Hi"}


def status(server, **headers):
    return server.post("/tokenize", BODY, headers=headers).status_code


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LOCALHOST.:8000", "127.0.0.1:9999", "127.0.1.1", "[::1]:8000"),
        *("0.0.0.0:8000", "llm.localhost", "host.docker.internal:8000"),
    ],
)
def test_every_name_of_this_machine_works_on_any_port(server, host):
    assert status(server, Host=host) == status(server, Host=host, Origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "host",
    [
        *("page.test", "page.test:8000", "localhost.page.test", "127.0.0.1.page.test"),
        *("notlocalhost", "page.test/.localhost", "page.test@localhost", "192.0.2.1", "[::1", "*"),
    ],
)
def test_any_other_name_is_refused(server, host):
    answer = server.post("/v1/completions", BODY, headers={"Host": host})
    assert answer.status_code == 403 and "--allowed-hosts" in answer.json()["error"]["message"]
    assert server.get("/metrics", headers={"Host": host}).status_code == 403
    assert status(server, Origin=f"http://{host}") == 403


def test_apps_may_call_and_pages_without_an_origin_may_not(server):
    for origin in ("vscode-webview://1a2b", "app://obsidian.md", "chrome-extension://x", "file://"):
        assert status(server, Origin=origin) == 200
    answer = server.post("/tokenize", BODY, headers={"Origin": "null"})
    assert answer.status_code == 403 and "--cors-origins" in answer.json()["error"]["message"]


def test_a_probe_may_ask_for_health_by_any_name(server):
    assert status(server) == 200  # so it has loaded
    assert server.get("/health", headers={"Host": "page.test"}).status_code == 200
    page = {"Host": "page.test", "Origin": "http://page.test"}
    assert server.get("/health", headers=page).status_code == 403


def test_flags_admit_proxies_and_pages(other):
    assert status(other, Host="llm.test") == status(other, Origin="https://llm.test") == 200
    assert status(other, Host="a.tunnel.test", Origin="https://a.tunnel.test") == 200
    assert status(other, Host="a.tunnel.test", Origin="https://b.tunnel.test") == 403
    assert status(other, Origin="http://app.test") == status(other) == 200
    assert status(other, Host="app.test") == status(other, Origin="http://page.test") == 403
    asking = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    assert requests.options(f"{other.url}/tokenize", headers=asking).status_code == 200

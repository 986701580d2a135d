"""The server under load, under failure, and as a process."""

import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import anthropic
import openai
import psutil
import pytest
import requests
from hypothesis import HealthCheck, given, settings

from runtime.server.forked import Forked
from runtime.server.harness import serving, until
from runtime.server.scripted import do, say

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
REFUSED = 'requests_total{outcome="refused"}'


@contextmanager
def posted(server, body, path="/v1/completions"):
    """A request on a bare socket, which closes when the block ends."""
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])), 60) as client:
        client.sendall((head + data).encode())
        yield client


def status_of(client):
    return int(client.recv(len("HTTP/1.1 200"))[-3:])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def crowd(server, visits, places):
    """Gives a client for each visit, once the server has refused all that have no place."""
    refused = server.metric(REFUSED) + len(visits) - places
    with ExitStack() as stack:
        clients = [stack.enter_context(posted(server, body, path)) for path, body in visits]
        until(lambda: server.metric(REFUSED) == refused, 20)
        yield clients


@pytest.fixture(scope="module")
def narrow(pack):
    flags = ["--max-running-requests", 1, "--max-queued-requests", 1, "--chunk-size", 16]
    with serving(pack, *flags, "--keep-alive-seconds", 0.02) as server:
        yield server


def test_a_full_queue_gets_429_and_leaving_frees_it(narrow):
    body = {"prompt": do("sleep", 0.05)} | ENDLESS
    with posted(narrow, body):
        until(lambda: narrow.metric("running_requests"))
        with posted(narrow, body):
            until(lambda: narrow.metric("waiting_requests"))
            with pytest.raises(openai.RateLimitError) as caught:
                narrow.complete("Hi", stream=True)
            assert caught.value.response.headers["retry-after"] == "1"
        until(lambda: not narrow.metric("waiting_requests"))
        assert narrow.metric("running_requests") == narrow.metric("kv_pages_used") > 0
    narrow.wait_until_idle()
    assert narrow.metric("kv_pages_used") == 0
    assert narrow.metric("generated_tokens_total") < ENDLESS["max_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_during_prefill_stops_it(narrow, stream):
    before = narrow.metric("prefilled_tokens_total")
    with posted(narrow, {"prompt": do("sleep", 0.3) + str(stream) * 300, "stream": stream}):
        until(lambda: narrow.metric("prefilled_tokens_total") > before)
    left = narrow.metric("prefilled_tokens_total")
    narrow.wait_until_idle()
    assert narrow.metric("prefilled_tokens_total") <= left + 2 * 16


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_during_decoding_stops_it(narrow, stream):
    before = narrow.metric("generated_tokens_total")
    with posted(narrow, {"prompt": do("sleep", 0.3), "stream": stream, "seed": 1} | ENDLESS):
        until(lambda: narrow.metric("generated_tokens_total") > before)
    left = narrow.metric("generated_tokens_total")
    narrow.wait_until_idle()
    assert narrow.metric("generated_tokens_total") <= left + 2
    assert narrow.metric("kv_pages_used") == 0


def test_a_long_prefill_sends_keep_alives(narrow):
    body = {"prompt": do("sleep", 0.1) + "long" * 10, "max_tokens": 1, "stream": True}
    assert narrow.post("/v1/completions", body).text.startswith(": keep-alive\n\n")
    events = narrow.client.responses.create(input=body["prompt"], max_output_tokens=1, stream=True)
    kinds = [event.type for event in events]  # Codex counts events only
    assert kinds[1:4] == ["response.in_progress"] * 3
    asked = {"messages": [{"role": "user", "content": body.pop("prompt")}]} | body
    assert 'event: ping\ndata: {"type":"ping"}' in narrow.post("/v1/messages", asked).text


def test_a_stream_goes_on_while_another_request_prefills(server):
    with posted(server, {"prompt": do("sleep", 0.005)} | ENDLESS):
        until(lambda: server.metric("running_requests"))
        before = server.metric("generated_tokens_total")
        server.complete([9] * 1900, max_tokens=1)
        assert server.metric("generated_tokens_total") - before > 1900 / 96


@pytest.mark.longest
def test_random_disconnects_leak_nothing(pack):
    def visit(number):
        dice = random.Random(number)
        prompt = [dice.randrange(2, 5)] * dice.randrange(1, 200) + [dice.randrange(2, 200)] * 9
        body = {"prompt": prompt, "max_tokens": dice.randrange(1, 12), "stream": number % 2 == 0}
        with posted(server, body) as client:
            for _ in range(dice.choice([0, 1, 2, 99])):
                client.recv(4096)

    def memory_after(numbers):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(visit, numbers))
        server.complete("Hi")
        server.wait_until_idle()
        processes = (psutil.Process(server.process.pid), server.engine)
        return sum(process.memory_info().rss for process in processes)

    with serving(pack, "--kv-tokens", 512) as server:  # it audits its pages after each request
        warm = memory_after(range(500))
        assert memory_after(range(500, 2000)) - warm < 3 << 20  # 2 kB for each request
        assert server.metric("kv_pages_used") == 0
        assert server.metric('requests_total{outcome="disconnected"}') > 100
        assert server.metric("cached_tokens_total") > 0
        server.complete("Once", n=8, max_tokens=66, extra_body={"ignore_eos": True})  # on 8 pages
        assert server.metric("preemptions_total")
        assert server.metric("time_to_first_token_seconds_count") > 100


def test_requests_that_overlap_start_no_more_threads(server):
    """Each thread that tokenizes would keep several MiB for good."""
    visits = [
        ("/tokenize", {"prompt": "many words " * 2000}),
        ("/detokenize", {"tokens": [9] * 20_000}),
        ("/v1/chat/completions", CHAT),
    ]
    assert all(server.post(*visit).ok for visit in visits)
    front = psutil.Process(server.process.pid)
    before = front.num_threads()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda visit: server.post(*visit).ok, visits * 6))
    assert front.num_threads() == before


@pytest.mark.parametrize(
    ("path", "sound"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [5]}),
    ],
)
@pytest.mark.longest
def test_schemathesis_finds_no_server_error(server, path, sound):
    """Few random prompts are valid, so each body is also sent with a sound one."""
    import schemathesis  # slow, and no other test needs it

    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    statuses = set()

    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy())
    def call(case):
        statuses.add(case.call(timeout=120).status_code)
        case.body |= sound
        statuses.add(case.call(timeout=120).status_code)
        assert max(statuses) < 500

    call()
    assert 200 in statuses


def test_keys_names_and_origins(pack, server):
    origin = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    allow = "access-control-allow-origin"
    assert allow not in server.get("/v1/models", headers=origin).headers
    flags = ["--served-model-name", "org/mine", "--cors-origins", "http://app.test"]
    with serving(pack, *flags, env={"KTRUNTIME_API_KEY": "secret"}) as guarded:
        assert guarded.url.startswith("http://127.0.0.1:")
        with pytest.raises(openai.AuthenticationError):
            guarded.client.models.list()
        assert guarded.get("/metrics").status_code == 401
        assert guarded.get("/health").status_code != 401
        assert allow in requests.options(f"{guarded.url}/v1/completions", headers=origin).headers
        guarded.client.api_key = "secret"
        with pytest.raises(openai.NotFoundError, match="org/mine"):
            guarded.complete("Hi")
        assert guarded.client.models.retrieve("org/mine").id == "org/mine"
        with anthropic.Anthropic(base_url=guarded.url, api_key="wrong") as client:
            count = partial(
                client.messages.count_tokens, messages=[{"role": "user", "content": ""}]
            )
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                count(model="org/mine")
            client.api_key = "secret"  # sent as x-api-key
            assert count(model="org/mine").input_tokens
            with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
                count(model="other")
        assert "secret" not in guarded.log


def test_loading_shows_in_health_limits_the_queue_and_can_be_interrupted(pack):
    bodies = {"/v1/responses": {"input": "Hi"}, "/tokenize": {"prompt": "Hi"}}
    bodies["/detokenize"] = {"tokens": [9]}
    loading = {"SCRIPTED_LOAD_SECONDS": "600"}
    with serving(pack, "--max-queued-requests", 3, env=loading) as server:
        health, engine = server.get("/health"), server.engine
        assert (health.status_code, health.json()) == (503, {"status": "loading"})
        with crowd(server, [*bodies.items()] * 2, places=4):
            pass
        until(lambda: server.log.count("status 499") == 4, 20)  # and their places are free again
        with crowd(server, [*bodies.items()] * 2, places=4) as clients:
            server.process.send_signal(signal.SIGINT)
            assert sorted(map(status_of, clients)) == 2 * [429] + 4 * [503]
        assert server.process.wait(60) == 0 and has_ended(engine)


def test_sigterm_drains_until_the_deadline(pack):
    with serving(pack, "--drain-seconds", 2) as server:
        short = server.complete(do("sleep", 0.02) + say("all of it"), stream=True)
        endless = server.complete(do("sleep", 0.02), stream=True, extra_body=ENDLESS)
        server.engine.terminate()
        server.process.terminate()
        assert "".join(chunk.choices[0].text for chunk in short) == "all of it"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(60) == 0


CHATS = [("/v1/chat/completions", CHAT)] * 6


@contextmanager
def stalled_template(server):
    """Stops the process that renders it, so that no chat is prepared until the block ends."""
    server.chat("Hi", max_tokens=1)
    (sandbox,) = set(psutil.Process(server.process.pid).children()) - {server.engine}
    sandbox.suspend()
    try:
        yield sandbox
    finally:
        sandbox.resume()


def test_a_request_whose_client_has_left_is_not_prepared(narrow):
    def answers():
        return sandbox.io_counters().write_count

    with stalled_template(narrow) as sandbox:
        before, left = answers(), narrow.log.count("status 499")
        with crowd(narrow, CHATS, places=2):
            pass
        until(lambda: narrow.log.count("status 499") == left + 2, 20)
    narrow.complete("Hi", max_tokens=1)
    begun = answers() - before  # for the first, whose turn had come
    narrow.chat("Hi", max_tokens=1)
    assert 0 < begun == answers() - before - begun


def test_only_so_many_requests_wait_to_be_prepared(narrow):
    with ExitStack() as stack:
        with stalled_template(narrow):
            clients = stack.enter_context(crowd(narrow, CHATS, places=2))
        assert sorted(map(status_of, clients)) == 2 * [200] + 4 * [429]
    assert narrow.post("/tokenize", {"prompt": "Hi"}).ok


def test_requests_that_have_not_reached_the_engine_get_503_after_draining(pack):
    flags = ["--drain-seconds", 0.01, "--max-running-requests", 1, "--max-queued-requests", 1]
    with serving(pack, *flags) as server:
        with stalled_template(server), crowd(server, CHATS, places=2) as clients:
            server.process.terminate()
            answers = [client.makefile().read() for client in clients]
        told = [one for one in answers if one.startswith("HTTP/1.1 503") and "shutting down" in one]
        assert len(told) == 2 and server.process.wait(60) == 0


def test_a_dead_engine_fails_requests_and_the_server(pack):
    with serving(pack) as server:
        stream = server.complete(do("sleep", 0.02), stream=True, extra_body=ENDLESS)
        with pytest.raises(openai.InternalServerError, match="Bus error"):
            server.complete(do("crash"))
        with pytest.raises(openai.APIError, match="Bus error"):
            list(stream)
        assert server.process.wait(60) == 1


def test_a_stuck_engine_is_reported_and_then_stopped(pack):
    with serving(pack, "--stall-seconds", 1) as server:
        stream = server.complete(do("sleep", 600), stream=True)
        until(lambda: server.get("/health").json() == {"status": "stuck"})
        with pytest.raises(openai.APIError, match="did not finish a step"):
            list(stream)
        assert server.process.wait(60) == 1


def test_the_engine_dies_with_the_front_end_even_inside_a_step(pack):
    with serving(pack) as server, server.complete(do("sleep", 600), stream=True):
        until(lambda: server.metric("waiting_requests"))  # the last report before the step
        engine = server.engine
        server.process.kill()
        assert until(lambda: has_ended(engine))


@pytest.mark.parametrize("fault", ["port", "pack", "template", "hosts"])
def test_a_bad_start_is_one_message(pack, server, tmp_path, fault):
    arguments, message = {
        "port": ([pack, "--port", server.url.rsplit(":", 1)[1]], "already in use"),
        "pack": ([tmp_path, "--port", "0"], "not a finished pack"),
        "template": ([pack, "--port", "0", "--chat-template", tmp_path / "x"], "No such file"),
        "hosts": ([pack, "--port", "0", "--allowed-hosts", "https://a.test/"], "takes names"),
    }[fault]
    (log := tmp_path / "log").touch()
    status = Forked(["serve", *map(str, arguments)], str(log), dict(os.environ)).wait(60)
    assert (status, log.read_text().count("\n")) == (1, 1)
    assert message in log.read_text()

"""No client holds up another. Time here is a clock that only the model's work advances."""

import asyncio
import json
import socket
import time
from itertools import islice, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions, EngineOptions, ServerOptions
from ktruntime.engine.engine import Engine
from ktruntime.engine.generation import Processor
from ktruntime.engine.request import Logprobs, Request, Sampling, Update
from ktruntime.server.answer import Answer
from ktruntime.server.metrics import Metrics
from ktruntime.server.openai.completions import ChatWriter, CompletionWriter
from ktruntime.server.openai.protocol import ChatBody, CompletionBody
from runtime.server.harness import VOCAB, until

DEEP = 32_768


class Timeline:
    """A step takes 20 ms, and a token 1 ms plus 10 for a context of 32K."""

    def __init__(self, pack, monkeypatch):
        options = EngineOptions(context=2 * DEEP, kv_tokens=4 * DEEP, speculate="off")
        self.engine, self.now, self.sizes = Engine(Pack(pack), options), 1.0, []
        self.engine.model.begin = self._begin
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def _begin(self, segments):
        self.sizes.append(sum(len(segment.tokens) for segment in segments))
        self.now += 0.02 + sum(len(s.tokens) * (0.001 + 0.01 * s.start / DEEP) for s in segments)
        logits = np.zeros((sum(segment.logits for segment in segments), VOCAB), np.float32)
        return lambda draws: SimpleNamespace(logits=SimpleNamespace(numpy=lambda: logits))

    def submit(self, prompt, max_tokens=None):
        self.engine.submit(request := Request(prompt, max_tokens, Sampling(temperature=0)))
        return request.id

    def prefill(self, prompt):
        """How long it takes, and when other requests get tokens meanwhile."""
        own, times = self.submit(prompt, 1), [self.now]
        while own not in (ids := [update.id for update in self.engine.step()]):
            times += [self.now] * len(ids)
        return self.now - times[0], [*times, self.now]


@pytest.fixture
def timeline(scripted_model, pack, monkeypatch):
    return Timeline(pack, monkeypatch)


def longest_gap(times):
    return max(later - earlier for earlier, later in pairwise(times))


def test_an_answer_and_a_long_prompt_each_get_half_of_the_time(timeline):
    alone, _ = timeline.prefill([7] * DEEP)
    assert timeline.sizes == [512] * (DEEP // 512)
    timeline.submit([5, 6])
    timeline.engine.step()
    beside, times = timeline.prefill([8] * DEEP)
    assert longest_gap(times) < 0.6  # a whole chunk takes up to 5.6 s
    assert len(times) * 0.022 > 0.45 * beside
    assert beside < 2.4 * alone


def test_a_prompt_that_goes_on_from_deep_in_the_cache_starts_with_a_short_step(timeline):
    timeline.prefill([7] * DEEP)
    timeline.submit([5] * 300)
    timeline.engine.step()
    assert longest_gap(timeline.prefill([7] * DEEP + [8] * 600)[1]) < 0.6


def test_a_gpu_s_long_steps_wait_until_nobody_is_answered(timeline):
    timeline.engine.scheduler.long_steps = range(1024, 4097)
    answer = timeline.submit([5, 6])
    timeline.engine.step()
    assert longest_gap(timeline.prefill([7] * 4096)[1]) < 0.6
    timeline.engine.cancel(answer)
    timeline.prefill([8] * 4096)
    assert timeline.sizes[-1] == 4096


def test_a_short_prompt_passes_a_long_one_that_is_slowed_down(timeline):
    timeline.prefill([7] * DEEP)
    timeline.submit([5, 6])
    timeline.submit([7] * DEEP + [8] * 9000, 1)
    timeline.prefill([9] * 2)
    assert timeline.prefill([9] * 200)[0] < 10  # the long one needs minutes


def test_a_reader_that_pauses_frees_its_place_and_misses_nothing(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    filling = body | {"stream": True, "n": 32, "max_tokens": 500}  # every place in the batch

    def generated():
        return server.metric("generated_tokens_total") - before

    def first_entries(lines):
        for line in lines:
            if line.startswith(b"data: {") and b'"index":0' in line:
                (choice,) = json.loads(line[6:])["choices"]
                yield from choice["logprobs"]["content"] if choice["logprobs"] else ()

    before = server.metric("generated_tokens_total")
    with server.post("/v1/chat/completions", filling, stream=True) as stream:
        stream.raw.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        until(lambda: generated() and not server.metric("kv_pages_used"))
        length = int(generated()) // 32 + 10
        assert length < 400
        whole = server.post("/v1/chat/completions", body | {"max_tokens": length}).json()
        resumed = list(islice(first_entries(stream.iter_lines(1 << 16)), length))
    assert resumed == whole["choices"][0]["logprobs"]["content"]
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_a_large_answer_is_encoded_in_turns_with_other_work(pack, echo, stream):
    """All of its tokens are there at once, as after a reader's pause."""
    tokens, scores = 500, Logprobs(-1.0, [(id, -2.0) for id in range(70, 90)])

    async def submit(requests, hear):
        (request,) = requests
        if echo:
            hear(Update(request.id, 0, prompt_scores=[scores] * (tokens - 1)))
        for _ in range(0 if echo else tokens):
            hear(Update(request.id, 0, 70, scores))
        hear(Update(request.id, 0, finish="length"))

    link = SimpleNamespace(submit=submit, cancel=lambda id: None, metrics=Metrics())
    link.options, processor = ServerOptions(), Processor(Pack(pack), ChatOptions())
    if echo:
        body = CompletionBody(prompt=[70] * tokens, echo=True, logprobs=20)
    else:
        body = ChatBody(messages=[{"role": "user", "content": "Hi"}], logprobs=True)
    generation = processor.prepare(body.to_request(), 2048)
    writer = (CompletionWriter if echo else ChatWriter)(body, generation, "model")
    spell, turns, sent = processor.tokenizer.token_bytes, [0], []

    def counted(token):
        turns[-1] += 1
        return spell(token)

    async def send(message):
        sent.append(message.get("body", b""))

    async def serve():
        answer = Answer(link, generation, writer, stream, 0)
        task = asyncio.create_task(answer({"type": "http", "path": "/"}, asyncio.Future, send))
        while not task.done():
            turns.append(0)
            await asyncio.sleep(0)
        await task

    processor.tokenizer.token_bytes = counted
    asyncio.run(serve())
    assert b"".join(sent).count(b"-2.0") >= 19 * (tokens - 1)
    assert max(turns) < sum(turns) / 4

"""A model that has learned something, so that its drafts are often right."""

import json
import runpy

import pytest
from click.testing import CliRunner

import ktruntime
from ktruntime.cli.bench import speed
from ktruntime.cli.bench.command import bench
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.mtp import MtpInput
from paths import ROOT
from runtime.engine.speculation.answers import acceptance, answers
from stepping import inner

pytestmark = pytest.mark.longest

SCRIPT = ROOT / "scripts" / "train-tiny-mtp"
PROMPTS = "The class", "When a function is", "If the value of", "Exceptions are", "A list", "Names"
BAR = 0.6  # of sampled text: greedy text from so small a model is a loop, and too easy to guess
SENTENCE = 'start: /[a-z ]{60,70}/ "."'
CROWDED = {"threads": 1, "context": 200, "kv_tokens": 448, "chunk_size": 48}
FIRST_DRAFTS = {"speculate": "mtp", "speculative_num_steps": 1, "threads": 1}


@pytest.fixture(scope="module")
def pack(scratch, converted):
    folder = scratch()
    runpy.run_path(str(SCRIPT))["main"]([str(folder), "--steps", "100"], standalone_mode=False)
    return converted(folder, "amxint8", 1, "int8")


def first_drafts_accepted(pack):
    with ktruntime.load(pack, **FIRST_DRAFTS) as engine:
        for seed, prompt in enumerate(PROMPTS):
            engine.generate(engine.tokenizer.encode(prompt), 40, temperature=1, seed=seed)
        assert inner(engine).speculator.drafted > 100
        return acceptance(engine)


def test_most_first_drafts_are_accepted(pack):
    assert first_drafts_accepted(pack) >= BAR


def test_with_the_halves_exchanged_they_are_not(pack, monkeypatch):
    def exchanged(self, embedding, hidden):
        embedding = self.ops.norm(embedding, self.embedding_norm, self.eps)
        hidden = self.ops.norm(hidden, self.hidden_norm, self.eps)
        return self.merges[0](self.ops.concat(hidden, embedding))[0]

    monkeypatch.setattr(MtpInput, "__call__", exchanged)
    assert first_drafts_accepted(pack) < BAR


def mixed_requests(engine):
    """Training ends differently on each CPU, so no ending is left to what the model may say."""
    text = "The value of an expression is the value of its last part. "
    shared = engine.tokenizer.encode(text * 3)
    unstopped = engine.generate(shared[:5], 60, ignore_eos=True, temperature=1, seed=4)
    latest_new_token = max(unstopped, key=unstopped.index)
    penalties = Sampling(0.7, top_p=0.9, repetition_penalty=1.2, presence_penalty=0.5, seed=2)
    return [
        Request(shared, 90, Sampling(0), logprobs=2),
        Request([*shared, 7], 70, Sampling(seed=1), logprobs=1, score_prompt="logprobs"),
        Request(shared[:70], 61, penalties),
        Request(shared[:9], 80, Sampling(0.5, seed=3), grammar=SENTENCE),  # runs past its end
        Request(shared[:9], 80, Sampling(0.5, seed=6), inner(engine).tokenizer.stop_ids, SENTENCE),
        Request(shared[:5], 90, Sampling(seed=4), frozenset([latest_new_token])),
        Request(shared, None, Sampling(0.3, seed=5)),  # to the end of the context
        Request(shared[:3], 0),
    ]


@pytest.fixture(scope="module")
def undrafted(pack):
    with ktruntime.load(pack, speculate="off", **CROWDED) as engine:
        requests = mixed_requests(engine)
        expected = answers(engine, requests)
        assert not inner(engine).speculator.drafted and inner(engine).scheduler.preemptions
    endings = [answer[-1].finish for answer in expected]
    assert endings == 4 * ["length"] + 2 * ["stop"] + 2 * ["length"]
    return requests, expected


@pytest.mark.parametrize(
    ("speculate", "steps"), [("mtp", 5), ("ngram", 7), ("auto", 3), ("auto", None)]
)
def test_answers_do_not_change(pack, undrafted, speculate, steps):
    requests, expected = undrafted
    with ktruntime.load(
        pack, speculate=speculate, speculative_num_steps=steps, **CROWDED
    ) as engine:
        for _ in ("new", "from the prefix cache"):
            assert answers(engine, requests) == expected
        assert 0 < acceptance(engine) < 1


def test_later_drafts_are_accepted_too(pack):
    with ktruntime.load(pack, **FIRST_DRAFTS | {"speculative_num_steps": 3}) as engine:
        request = Request(engine.tokenizer.encode(PROMPTS[1]), 200, Sampling(seed=0))
        assert max(map(len, inner(engine).stream(request))) == 4


def test_bench_speculates_only_when_asked(pack, monkeypatch):
    monkeypatch.setattr(speed, "read_bandwidth", lambda _: 1e9)  # it takes seconds

    def run(*flags):
        sizes = "--prompt", "8", "--generate", "20", "--rounds", "1", "--threads", "1"
        return json.loads(CliRunner().invoke(bench, [str(pack), "--json", *sizes, *flags]).stdout)

    assert "draft_tokens" not in run()
    assert run("--speculate", "mtp", "--speculative-num-steps", "2")["accepted_draft_tokens"] > 0

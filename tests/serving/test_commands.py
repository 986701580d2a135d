"""`ktruntime.load`, `generate` and `chat` on the scripted model."""

import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import ktruntime
from ktformats.errors import KtError
from ktruntime import cli
from serving.harness import SCRIPTED
from serving.scripted import do, say

pytestmark = pytest.mark.usefixtures("scripted_model")


@pytest.fixture
def run(pack, monkeypatch):
    monkeypatch.setattr(cli, "log_to_stderr", lambda: None)
    return lambda command, *arguments, input=None: CliRunner().invoke(
        cli.main, [command, str(pack), *arguments], input, catch_exceptions=False
    )


def test_generate_follows_the_logits(pack):
    with ktruntime.load(pack, chunk_size=16) as engine:
        prompt = list(range(5, 95))
        answer = engine.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True)
        logits = engine.logits(prompt + answer)
        assert logits.shape == (98, 384)
        assert logits[89:-1].argmax(1).tolist() == answer
        assert engine.generate(prompt, max_tokens=0) == []
        assert engine.generate(engine.tokenizer.encode(say(""))) == [0]
    with pytest.raises(KtError, match="closed"):
        engine.generate(prompt)


def test_load_refuses_bad_input(pack):
    with pytest.raises(KtError, match="Unknown option 'thread'"):
        ktruntime.load(pack, thread=2)
    with ktruntime.load(pack, context=64) as engine:
        for ids, message in [([], "empty"), ([384], "384"), ([1] * 65, "65"), ("a", "whole")]:
            with pytest.raises(KtError, match=message):
                engine.logits(ids)
        with pytest.raises(KtError, match="'temp'"):
            engine.generate([1], temp=0)
        assert len(engine.logits([1] * 64)) == 64


def test_generate_prints_only_the_answer_on_stdout(run):
    result = run("generate", say("<think>Hm.</think>你好"))
    assert result.stdout == "你好\n"
    assert result.stderr.startswith("Hm.") and "tok/s" in result.stderr
    raw = run("generate", "-", "--raw", "--max-tokens", "2", input=say("abc"))
    assert raw.stdout == "ab\n" and f"[{len(say('abc'))} prompt tokens" in raw.stderr


def test_chat_keeps_the_conversation_and_takes_several_lines(run):
    lines = [
        f'"""a\n\n{say("One.")}"""',
        "x" * 3000,
        f"b\\\n{say('Two.')}",
        "/clear",
        say("3"),
    ]
    result = run("chat", input="\n".join(lines) + "\n")
    assert (result.exit_code, result.stdout) == (0, "One.\nTwo.\n3\n")
    _, first, refused, second, third = result.stderr.splitlines()
    length = int(first[1:].split()[0])
    assert "maximum context" in refused and f"({length + 4} cached)" in second
    assert int(third[1:].split()[0]) < length


def test_ctrl_c_stops_the_answer_and_not_the_chat(pack):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*SCRIPTED, "chat", pack], text=True, **pipes) as process:
        print(do("sleep", 0.05) + say("a" * 500), file=process.stdin, flush=True)
        assert process.stdout.read(1) == "a"
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(say("next") + "\n", timeout=60)
    assert process.returncode == 0 and "interrupted" in errors
    assert out.endswith("\nnext\n") and len(out) < 400


def test_help_imports_nothing_heavy():
    code = "import sys, ktruntime.cli; print({'numpy', 'pydantic', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

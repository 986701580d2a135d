"""`generate` and `chat` on the scripted model."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ktruntime import cli
from ktruntime.config.options import ChatOptions
from runtime.server.harness import SCRIPTED, TEMPLATE
from runtime.server.scripted import do, say

pytestmark = pytest.mark.usefixtures("scripted_model")


@pytest.fixture
def run(pack, monkeypatch):
    monkeypatch.setattr(cli, "log_to_stderr", lambda: None)
    return lambda command, *arguments, input=None, pack=pack: CliRunner().invoke(
        cli.main, [command, str(pack), *arguments], input, catch_exceptions=False
    )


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


@pytest.mark.parametrize("last, named", [('"""x""" is what?', '"""'), ("C:\\", "\\")])
def test_chat_says_that_an_unfinished_message_was_not_sent(run, last, named):
    result = run("chat", input=f"{say('One.')}\n{last}\n")
    assert (result.exit_code, result.stdout) == (1, "One.\n")
    assert named in result.stderr.partition("was not sent")[2]


def test_typed_chat_keeps_its_prompts_out_of_a_redirected_output(pack):
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{say('One.')}\n/exit\n".encode())
    result = subprocess.run([*SCRIPTED, "chat", pack], stdin=terminal, capture_output=True)
    os.close(keyboard)
    os.close(terminal)
    assert result.stdout == b"One.\n" and b">>> " in result.stderr


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_too_long_a_prompt_is_refused_before_loading(run, monkeypatch, flags):
    monkeypatch.setattr(sys.modules["ktruntime.loading"], "load_model", None)
    assert "maximum context" in run("generate", "a" * 99, "--context", "64", *flags).stderr


def test_a_raw_prompt_needs_no_sound_template(run, pack_with):
    pack = pack_with({"chat_template.jinja": "{% if"})
    assert "chat template has an error" in run("generate", say("ok"), pack=pack).stderr
    assert run("generate", say("ok"), "--raw", pack=pack).stdout == "ok\n"


def test_ctrl_c_stops_the_answer_and_not_the_chat(pack):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*SCRIPTED, "chat", pack, "--context", "2048"]
    with subprocess.Popen(command, text=True, **pipes) as process:
        print(do("sleep", 0.05) + say("a" * 500), file=process.stdin, flush=True)
        assert process.stdout.read(1) == "a"
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(say("next") + "\n", timeout=60)
    assert process.returncode == 0 and "interrupted" in errors
    assert out.endswith("\nnext\n") and len(out) < 400


def test_text_reads_the_same_with_a_byte_order_mark_and_crlf(run, tmp_path):
    def saved(text, encoding):
        marked = "\ufeff" + text.replace("\n", "\r\n")
        return marked.encode(encoding) if encoding else text.encode()

    def outputs(encoding):
        """Unscripted, the model answers with a hash of the prompt."""
        (file := tmp_path / "模 板.jinja").write_bytes(saved("你\n" + TEMPLATE, encoding))
        flags = ["--chat-template", str(file), "--temperature", "0", "--max-tokens", "9"]
        lines = saved('"""上\nb"""\nc\\\nd\n', encoding)
        results = run("generate", "-", *flags, input=lines), run("chat", *flags, input=lines)
        return [(one.stdout, re.findall(r"(\d+) prompt tokens", one.stderr)) for one in results]

    clean = outputs(None)
    assert outputs("utf-8") == clean and [len(answers) for _, answers in clean] == [1, 2]


@pytest.mark.parametrize("command", [["chat"], ["generate", "-"]])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_piped_text_in_utf16_is_refused(run, command, encoding):
    result = run(*command, input="一些中文，用来提问。\n".encode(encoding))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Standard input is not UTF-8 text" in result.stderr


def test_chat_keeps_commands_from_the_model(run):
    lines = [
        "/help",
        "/quit",
        "/clear all",
        f"/etc/hosts {say('Path.')}",
        f'"""/exit {say("Sent.")}"""',
    ]
    result = run("chat", input="\n".join(lines) + "\n")
    assert result.stdout == "Path.\nSent.\n"
    greeting, asked, unknown, extended, *_ = result.stderr.splitlines()
    assert asked == greeting and "/clear" in asked
    assert unknown.startswith("/quit is not a command") and "was not sent" in extended


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("empty.jinja", b"\n", "not a Jinja template"),
        ("chat_template.json", b'{"chat_template": "a"}', "not a Jinja template"),
        ("latin.jinja", b"caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_template(run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    result = run("generate", "Hi", "--chat-template", str(tmp_path / name))
    assert result.exit_code == 1 and message in result.stderr


def test_choices_may_be_in_capitals(run):
    result = run("generate", say("ok"), "--thinking", "OFF", "--speculate", "NGram")
    assert result.stdout == "ok\n"
    assert ChatOptions(thinking="On").thinking == "on"


def test_an_ascii_locale_and_a_path_with_spaces_and_chinese(pack, tmp_path):
    shutil.copytree(pack, tmp_path / "我的 pack")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    locale["PYTHONIOENCODING"] = "latin-1"  # click replaces an ASCII stream by itself
    prompt = "é" + say("你好")
    command = [*SCRIPTED, "generate", f"{tmp_path}/我的 pack/", prompt, "--raw"]
    result = subprocess.run(command, env=os.environ | locale, capture_output=True)
    assert result.stdout.decode() == "你好\n", result.stderr
    assert f"[{len(prompt.encode())} prompt tokens" in result.stderr.decode()

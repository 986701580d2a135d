"""`--config`, sizes with units, and the groups in the help."""

import json
import re
from dataclasses import fields
from pathlib import Path

import click
import pytest

from ktruntime import cli
from ktruntime.config.options import ChatOptions, EngineOptions, SamplingDefaults, ServerOptions
from paths import ROOT


@pytest.fixture
def serve(command, tmp_path, served):
    """Gives the pack and the settings that the server would get, or else the error."""

    def run(text, *flags, status=0):
        (file := tmp_path / "serve.toml").write_bytes(text.encode() if type(text) is str else text)
        printed = command("serve", *flags, "--config", file, status=status)
        return printed if status else served.pop()

    return run


def test_a_file_sets_what_the_flags_would_and_the_command_line_wins(serve):
    text = """model = "pack"
        context = "32k"
        kt-cpuinfer = 3
        prefix_cache = false
        kv-bits = 8
        top-p = 1
        cors-origins = ["http://a.test", "http://b.test"]
        chat-template = "~/mine.jinja"
        [chat-template-kwargs]
        depth = 2"""
    chat = ChatOptions(str(Path.home() / "mine.jinja"), {"depth": 2})
    rest = (
        chat,
        ServerOptions(cors_origins="http://a.test,http://b.test"),
        SamplingDefaults(top_p=1),
    )
    engine = EngineOptions(context=32768, threads=3, prefix_cache=False, kv_bits=8)
    assert serve(text) == (Path("pack"), engine, *rest)
    assert serve("\ufeff" + text.replace("\n", "\r\n")) == serve(text)
    flags = "other", "--context", "1.5K", "--prefix-cache", "--kv-bits", 16
    assert serve(text, *flags) == (Path("other"), EngineOptions(context=1536, threads=3), *rest)
    assert serve(text, "--kt-weight-path", "other")[0] == Path("other")


def test_every_flag_with_a_default_can_be_written_in_the_file(serve):
    groups = EngineOptions, ChatOptions, ServerOptions, SamplingDefaults
    usual = {f.name: f.default for group in groups for f in fields(group) if f.default is not None}
    text = "\n".join(f"{name} = {json.dumps(value)}" for name, value in usual.items())
    assert len(usual) > 20 and serve(text, "pack")[1:] == tuple(group() for group in groups)


@pytest.mark.parametrize(
    "text, message",
    [
        ("contxt = 1", "unknown key 'contxt'. Did you mean 'context'?"),
        ("no-prefix-cache = true", "Write `prefix-cache = false`"),
        ("[xyz]\nport = 1", "has no sections"),
        ("context = 32k", "not valid TOML"),
        ("threads = 2.5", "invalid value for threads"),
        ("threads = true", "invalid value for threads"),
        ("port = [1]", "invalid value for port"),
        ('model = "a\\u0000"', "U+0000"),
        ("port = 70000", "invalid value for port"),
        ('prefix-cache = "no"', "true or false"),
        ('context = "32G"', "not a size such as 4096 or 32k"),
        ("tp = 1\ntensor-parallel-size = 2", "twice"),
        ("chat-template-kwargs = 1", "not a JSON object"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(serve, text, message):
    error = serve(text, "pack", status=1)
    assert "serve.toml" in error and message in error


def test_plan_reads_the_file_in_the_manual(serve, command, shared_models, tmp_path, caplog):
    (text,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/flags.md").read_text())
    assert serve(text, "pack")[1].context == 65536
    file, model = tmp_path / "serve.toml", shared_models / "Qwen3.5-35B-A3B"
    file.write_text('gpu = ["24G"]\n' + text)
    planned = json.loads(command("plan", model, "--config", file, "--ram", "64G", "--json"))
    assert (planned["context"], planned["device"]) == (65536, "cuda:0")
    assert "`plan` has no use for port, " in caplog.text
    assert "No such file" in command("plan", "--config", tmp_path / "absent", status=1)


def test_sizes_take_units(serve):
    flags = "--kv-tokens 1m --gpu-prefill-threshold 2k --gpu-reserve 2GiB --state-memory 1G"
    sizes = {"gpu_prefill_threshold": 2048, "gpu_reserve": 2048, "state_memory": 954}
    assert serve("", "pack", *flags.split())[1] == EngineOptions(kv_tokens=1 << 20, **sizes)
    assert EngineOptions(context="128k", gpu_reserve=300).context == 131072
    for size in ("0k", "-1", "k", "1e3", "3.5", ""):
        assert "--context" in serve("", "pack", "--context", size, status=2)


def test_the_help_is_grouped_and_the_manual_has_every_flag(command):
    sections = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", command("serve", "--help")))
    assert "--port" in sections["Server"] and "--gpu-experts" in sections["GPU"]
    assert max(text.count("\n  -") for text in sections.values()) < 20
    page = (ROOT / "docs/flags.md").read_text() + (ROOT / "docs/from-ktransformers.md").read_text()
    for option in (p for p in cli.serve.params if isinstance(p, click.Option)):
        assert any(option.opts[0] in text for text in sections.values())
        assert any(f"`{flag}" in page for flag in option.opts + option.secondary_opts), option

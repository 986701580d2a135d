"""KTransformers' flags, as `serve` takes them."""

import re
import shlex
from pathlib import Path

import pytest

from ktruntime.config.options import EngineOptions
from paths import ROOT

DOCS = ROOT / "docs"


def test_every_flag_of_ktransformers_reaches_a_setting(command, served):
    line = """--kt-weight-path pack --kt-method AMXINT8 --kt-cpuinfer 60 --kt-threadpool-count 2
        --kt-numa-nodes '0 1' --kt-num-gpu-experts 30 --kt-gpu-experts-ratio 0.1
        --kt-expert-placement-strategy front-loading --kt-max-deferred-experts-per-token 2
        --kt-gpu-prefill-token-threshold 400 --kt-enable-dynamic-expert-update
        --chunked-prefill-size 4096 --max-total-tokens 9000 --context-length 8000
        --disable-radix-cache"""
    command("serve", *shlex.split(line))
    cpu = {"expect_format": "amxint8", "threads": 60, "pools": 2, "numa_nodes": "0 1"}
    gpu = {"gpu_experts": 30, "gpu_experts_ratio": 0.1, "expert_placement": "front-loading"}
    gpu |= {"deferred_experts": 2, "gpu_prefill_threshold": 400, "dynamic_experts": True}
    sizes = {"chunk_size": 4096, "kv_tokens": 9000, "context": 8000, "prefix_cache": False}
    assert [call[:2] for call in served] == [(Path("pack"), EngineOptions(**cpu, **gpu, **sizes))]
    page = (DOCS / "from-ktransformers.md").read_text()
    assert all(f"`{flag}" in page for flag in re.findall(r"--[a-z-]+", line))


@pytest.mark.parametrize(
    "line",
    [
        "",
        "pack --kt-weight-path other",
        "pack --kt-method FP8",
        "pack --kt-numa-nodes 0 1",
        "pack --kt-expert-placement-strategy random",
        "pack --mem-fraction-static 0.9",
    ],
)
def test_what_has_no_counterpart_is_a_usage_error(command, served, line):
    command("serve", *line.split(), status=2)
    assert not served


def test_the_examples_in_the_docs_work(command, served):
    page = (DOCS / "from-ktransformers.md").read_text().replace("\\\n", "")
    lines = re.findall(r"(?m)^ktruntime (serve .*)", page)
    for line in lines:
        command(*shlex.split(line))
    assert len(served) == len(lines) > 1

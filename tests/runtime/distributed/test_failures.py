"""Ranks that disagree, die or stall."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import openai
import psutil
import pytest
import torch.distributed as dist

import ktruntime
from ktformats.errors import KtError
from ktruntime import loading
from ktruntime.config.options import ModelOptions
from ktruntime.distributed import following, launch
from ktruntime.distributed.rank import torchrun_seat
from ktruntime.distributed.worker import lead_or_follow
from ktruntime.model.step import Segment
from runtime.distributed.forked import fork_ranks, layout
from runtime.server.harness import REAL, serving, until
from stepping import inner, opened

FLAGS = "--threads", 2, "--oversubscribe", "--speculate", "off"


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


@pytest.mark.parametrize(
    ("flag", "sent", "said"),
    [
        ("--tensor-parallel-size", signal.SIGKILL, "Rank 1 has gone"),
        ("--pipeline-parallel-size", signal.SIGSTOP, "Rank 1 was silent for 8 s"),
    ],
)
def test_a_rank_that_is_lost_in_mid_stream_ends_everything(tiny_pack, flag, sent, said):
    flags = *FLAGS, flag, 2, "--rank-timeout", 8
    with serving(tiny_pack("qwen3_moe"), *flags, program=REAL) as server:
        stream = server.complete([5], max_tokens=1000, stream=True, logit_bias={"0": -100})
        next(stream)
        (follower,) = (engine := server.engine).children()
        follower.send_signal(sent)
        with pytest.raises(openai.APIError, match=said):
            list(stream)
        assert server.process.wait(30) == 1 and said in server.log
        until(lambda: gone([engine, follower]), 30)


def test_no_rank_outlives_a_killed_server(tiny_pack):
    command = [*REAL, "serve", tiny_pack("qwen3_moe"), "--port", 0, "--tp", 2, *FLAGS]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server:
        family = partial(psutil.Process(server.pid).children, recursive=True)
        until(lambda: len(family()) == 2)  # before the ranks have met
        others = family()
        server.kill()
    until(lambda: gone(others), 30)


def test_an_idle_engine_notices_a_lost_rank(tiny_pack, monkeypatch):
    fork_ranks(monkeypatch)
    with ktruntime.load(tiny_pack("deepseek_v3", mtp=True), **layout(1, 3)) as engine:
        assert len(engine.generate([5], 2, ignore_eos=True)) == 2
        second, third = inner(engine).model.comm._local.processes
        third.kill()
        until(lambda: second.exitcode is not None, 30)
        with pytest.raises(KtError, match="Rank 2 has gone"):
            engine.generate([5], 2)


def test_a_rank_removes_the_meeting_place_if_the_leader_cannot(tiny_pack, monkeypatch):
    fork_ranks(monkeypatch)
    with ktruntime.load(tiny_pack("qwen3_moe"), **layout(1, 2)) as engine:
        ranks = inner(engine).model.comm
        monkeypatch.setattr(ranks._local, "end", lambda: ranks._local.processes[0].join(30))
        ranks._watchdog.report("The leader has failed.")
        assert not Path(ranks._local.home.name).exists()


def test_a_closed_engine_leaves_the_environment_as_it_was(tiny_pack, monkeypatch):
    fork_ranks(monkeypatch)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth7")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    with opened(tiny_pack("qwen3_moe"), **layout(1, 2)):
        assert os.environ["GLOO_SOCKET_IFNAME"] == os.environ["NCCL_SOCKET_IFNAME"] == "lo"
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth7" and "NCCL_SOCKET_IFNAME" not in os.environ


def test_a_failure_while_groups_form_lets_the_caller_try_again(tiny_pack, monkeypatch):
    def refuse(*_, **__):
        raise KtError("No group today.")

    fork_ranks(monkeypatch)
    monkeypatch.setattr(dist, "new_group", refuse)
    with pytest.raises(KtError, match="No group today"):
        opened(tiny_pack("qwen3_moe"), **layout(1, 2))
    assert not dist.is_initialized()


def test_gloo_s_greetings_stay_off_stdout(tiny_pack, monkeypatch, capfd):
    def greeting(real, *arguments, **named):
        os.write(1, b"[Gloo] connected\n")
        return real(*arguments, **named)

    fork_ranks(monkeypatch)
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(dist, name, partial(greeting, getattr(dist, name)))
    with opened(tiny_pack("qwen3_moe"), **layout(1, 2)):
        os.write(1, b"a result")
    assert capfd.readouterr().out == "a result"


def test_a_rank_that_cannot_start_is_named_and_nothing_is_left(tiny_pack, monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "FOLLOWER", [sys.executable, "-c", "raise SystemExit(3)"])
    pack = tiny_pack("qwen3_moe")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KtError, match="Rank 1 ended with status 3"):
        ktruntime.load(pack, **layout(2, 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("size", "stages"), [(64, 1), (1, 64)])
def test_too_many_ranks_are_refused_before_any_starts(tiny_pack, monkeypatch, size, stages):
    monkeypatch.setattr(loading, "LocalRanks", lambda *_: pytest.fail("Ranks were started."))
    with pytest.raises(KtError, match="parallel-size can be at most"):
        ktruntime.load(tiny_pack("qwen3_moe"), **layout(size, stages))


def test_a_rank_lost_while_the_leader_is_busy_raises_in_the_caller(tiny_pack, monkeypatch):
    def load(pack, plan, options, ranks):
        ranks._local.processes[0].kill()
        ranks._watchdog.join()  # it has done all that it does, such as ending the process
        return real(pack, plan, options, ranks)

    fork_ranks(monkeypatch)
    real = loading._load
    monkeypatch.setattr(loading, "_load", load)
    with pytest.raises(KtError, match="Rank 1 has gone"):
        ktruntime.load(tiny_pack("qwen3_moe"), **layout(1, 2))


def test_a_step_that_was_never_finished_does_not_shift_later_ones(tiny_pack, monkeypatch):
    fork_ranks(monkeypatch)
    with opened(tiny_pack("qwen3_moe"), **layout(1, 2)) as model:
        step = [Segment([5, 6, 7], 0, [0], 1)]
        expected = model.step(step).logits.clone()
        model.begin([Segment([8, 9, 10], 0, [1], 1)])
        assert model.step(step).logits.equal(expected)


def from_folder(other, setattr, rank, folder, options):
    return other, options


def with_a_small_cache(setattr, rank, folder, options):
    return rank and (folder, replace(options, kv_bits=8))


def without_graphs(setattr, rank, folder, options):
    return rank and (folder, replace(options, cuda_graphs=False))


def test_ranks_must_have_the_same_pack_and_options(tiny_pack, monkeypatch):
    pack = tiny_pack("qwen3_moe")
    fork_ranks(monkeypatch, partial(from_folder, tiny_pack("qwen3_moe", seed=1)))
    with pytest.raises(KtError, match="Rank 1 has another pack"):
        ktruntime.load(pack, **layout(2, 1))
    fork_ranks(monkeypatch, with_a_small_cache)
    with pytest.raises(KtError, match="--kv-bits is 8 on rank 1, and 16 on rank 0"):
        ktruntime.load(pack, **layout(1, 2))
    fork_ranks(monkeypatch, without_graphs)
    with pytest.raises(KtError, match="--cuda-graphs is False on rank 1"):
        ktruntime.load(pack, **layout(2, 1))


def test_the_leader_reports_a_later_stages_damaged_or_missing_file(
    tiny_pack, monkeypatch, tmp_path
):
    copy = shutil.copytree(pack := tiny_pack("qwen3_moe"), tmp_path / "copy")
    file = copy / "layer-001.experts-1.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    fork_ranks(monkeypatch, partial(from_folder, copy))
    with pytest.raises(KtError, match=r"Rank 1: .*layer-001.experts-1.safetensors does not match"):
        ktruntime.load(pack, **layout(1, 2))
    file.unlink()
    with pytest.raises(KtError, match="layer-001"):
        ktruntime.load(pack, **layout(1, 2))


def as_if_large(setattr, *_):
    real = loading._load

    def load(pack, plan, *rest):
        return real(pack, replace(plan, host=replace(plan.host, free=0)), *rest)

    setattr(loading, "_load", load)


def test_peers_read_a_large_pack_together(tiny_pack, monkeypatch):
    pack, logits = tiny_pack("glm4_moe", mtp=True), []
    for prepare in (None, as_if_large):
        fork_ranks(monkeypatch, prepare)
        with ktruntime.load(pack, **layout(2, 1)) as engine:
            logits.append(engine.logits([5, 6, 7]))
            reader = inner(engine).model.backend.reader
            assert (type(reader).__name__ == "SharedReader") == bool(prepare)
    assert logits[0].equal(logits[1])


@pytest.fixture
def second_of_four(monkeypatch):
    for name, value in {"RANK": 1, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "MASTER_ADDR": "::1"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("KTRUNTIME_RANK_SECRET", "what only the hosts know")
    for name in ("ktruntime", "ktkernels"):  # a follower puts its rank into their lines
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])


def test_torchrun_can_end_a_rank_whose_leader_never_comes(second_of_four, tiny_pack, monkeypatch):
    def meet(*_):
        raise KtError(f"Ignoring SIGTERM: {signal.getsignal(signal.SIGTERM) == signal.SIG_IGN}")

    monkeypatch.setattr(following, "Ranks", meet)
    with pytest.raises(KtError, match="Ignoring SIGTERM: False"):
        lead_or_follow(tiny_pack("qwen3_moe"), ModelOptions(pipeline_parallel_size=2))


def test_torchrun_without_a_size_gives_separate_models_and_says_so(
    second_of_four, tmp_path, caplog
):
    with caplog.at_level(logging.INFO, "ktruntime"):
        lead_or_follow(tmp_path, ModelOptions())
    assert "Each of torchrun's 4 processes loads the whole model" in caplog.text


def test_torchrun_must_start_as_many_processes_as_the_sizes_need(second_of_four):
    assert torchrun_seat(ModelOptions()) is None
    stages = ModelOptions(pipeline_parallel_size=2)
    assert torchrun_seat(stages).sized(stages).tensor_parallel_size == 2
    with pytest.raises(KtError, match="torchrun started 4 processes, but 3 stage"):
        torchrun_seat(stages).sized(ModelOptions(pipeline_parallel_size=3))

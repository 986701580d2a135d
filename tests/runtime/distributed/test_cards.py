"""The hybrid engine on several simulated cards, which queue collectives like all their work."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import ktruntime
from ktformats.errors import KtError
from ktruntime.backends.cuda import driver, loading
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.distributed.connected import Ranks
from ktruntime.hardware.machine import Gpu
from ktruntime.planning import members
from runtime.backends.cuda.hybrid import BOUND
from runtime.backends.cuda.simulated import Remote, Simulated
from runtime.distributed.forked import fork_ranks, layout
from runtime.distributed.test_matching import IDS, MILD, SMALL, alone, outputs
from stepping import opened, token_errors


def queued(collective):
    def call(*arguments, **named):
        remote = [each for each in tree_leaves(arguments) if isinstance(each, Remote)]
        if not remote:
            return collective(*arguments, **named)
        own = tree_map_only(Remote, lambda tensor: tensor.memory, arguments)
        return remote[0].owner.queue(lambda: collective(*own, **named))

    return call


def with_cards(setattr, *_):
    setattr(members, "find_gpus", lambda measured: (Gpu("simulated", 8 << 30),) * 4)
    setattr(driver, "CudaDevice", lambda name: Simulated())
    setattr(loading, "best_kernels", PlainKernels)
    setattr(Ranks, "use_cards", lambda ranks, stages: None)
    for name in ("all_reduce", "broadcast", "gather"):
        setattr(dist, name, queued(getattr(dist, name)))


def with_one_graphless_card(setattr, rank, *_):
    with_cards(setattr)
    if rank == 1:
        setattr(Simulated, "capture", Simulated.__base__.capture)


class CannotDecode:
    """Stands in for Triton. It passes the comparisons, which attend over two pages."""

    name, attention_reads_span = "Suspect", True

    def __getattr__(self, name):
        return getattr(PlainKernels(), name)

    def attend(self, q, *rest):
        if rest[-1] != 128:
            raise ValueError("does not compile")
        return PlainKernels().attend(q, *rest)


def with_one_card_that_cannot_decode(setattr, rank, *_):
    with_cards(setattr)
    setattr(loading, "best_kernels", CannotDecode)
    if rank == 0:
        setattr(CannotDecode, "attend", PlainKernels.attend)


def with_a_second_stage_on_the_cpu(setattr, rank, folder, options):
    with_cards(setattr)
    return rank and (folder, replace(options, device="cpu", gpu_experts="auto"))


@pytest.mark.parametrize(
    ("family", "size", "stages", "prepare", "options"),
    [
        ("glm4_moe", 4, 1, with_cards, {"gpu_prefill_threshold": 33}),
        ("deepseek_v32", 2, 2, with_cards, {"gpu_prefill_threshold": 0}),
        ("deepseek_v3", 2, 1, with_one_graphless_card, {}),
        ("deepseek_v3", 1, 2, with_a_second_stage_on_the_cpu, {}),
    ],
)
def test_cards_match_one_process(tiny_pack, monkeypatch, family, size, stages, prepare, options):
    pack = tiny_pack(family, mtp=True, **MILD.get(family, {}))
    expected = alone(pack, backend="reference")
    fork_ranks(monkeypatch, prepare)
    with opened(pack, **SMALL, **layout(size, stages), gpu_experts=3, **options) as model:
        for some in token_errors(outputs(model), expected).split(len(IDS)):
            assert some.isfinite().all() and some.median() < BOUND
        assert bool(model.backend.device.replays) == (prepare is not with_one_graphless_card)
        host = model.backend.layers["mtp-000"].host
        assert host.gate_up.rows == 2 * 128 * -(-3 // size)  # of an expert's three blocks


def test_the_first_card_samples_from_all_cards_logits(tiny_pack, monkeypatch):
    fork_ranks(monkeypatch, with_cards)
    with ktruntime.load(tiny_pack("minimax_m2"), **SMALL, **layout(2, 1)) as engine:
        answer = engine.generate(IDS[:9], 12, temperature=0, ignore_eos=True)
        assert answer == engine.logits(IDS[:9] + answer)[8:-1].argmax(1).tolist()
        assert max(answer) >= 256 > min(answer)  # so both cards' runs of the vocabulary


def test_all_cards_fall_back_if_one_fails_in_its_first_step(tiny_pack, monkeypatch, caplog):
    fork_ranks(monkeypatch, with_one_card_that_cannot_decode)
    with opened(tiny_pack("mixtral"), **SMALL, **layout(2, 1), gpu_prefill_threshold=0) as model:
        assert isinstance(model.backend.gpu.kernels, PlainKernels) and model.main.graphs.captured
    assert "Suspect failed: another rank's check failed" in caplog.text


@pytest.mark.parametrize("route", ["close", "exit", "failed load"])
def test_no_graph_outlives_the_collectives(tiny_pack, monkeypatch, route):
    """NCCL would wait for it without end."""
    device, alive, destroy = Simulated(), [], dist.destroy_process_group

    def refuse(_):
        raise KtError("The load fails after the first capture.")

    fork_ranks(monkeypatch, with_cards)
    monkeypatch.setattr(driver, "CudaDevice", lambda name: device)
    monkeypatch.setattr(
        dist, "destroy_process_group", lambda: (alive.append(len(device.graphs)), destroy())
    )
    if route == "failed load":
        monkeypatch.setattr("ktruntime.loading.log_residency", refuse)
    options = SMALL | layout(2, 1) | {"gpu_prefill_threshold": 0}
    with suppress(KtError), opened(tiny_pack("mixtral"), **options) as model:
        if route == "exit":
            model.comm.close()  # what is registered with atexit
    assert device.captures and alive == [0]

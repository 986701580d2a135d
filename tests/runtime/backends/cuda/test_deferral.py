"""Deferral without a GPU."""

import pytest
import torch

import tiny
from ktformats.errors import KtError
from runtime.backends.cuda.hybrid import BOUND, cpu_logits, distance, reference
from stepping import opened, random_ids, run

IDS = random_ids(24, tiny.VOCAB)


def deferring_logits(model, count):
    """transformers' Mixtral, with hooks that hand each layer's lightest experts to the next."""
    layers, late = model.model.layers, [0]

    def defer(experts, inputs, whole):
        x, ids, shares = inputs
        light = shares <= shares.kthvalue(count, keepdim=True).values
        due = late.pop()
        late.append(
            0 if experts is layers[-1].mlp.experts else experts.forward(x, ids, shares * light)
        )
        return whole - late[0] + due

    hooks = [layer.mlp.experts.register_forward_hook(defer) for layer in layers]
    try:
        with torch.no_grad():
            return model(torch.tensor([IDS])).logits[0]
    finally:
        for hook in hooks:
            hook.remove()


def test_the_lightest_experts_join_one_layer_later(checkpoint, tiny_pack):
    expected = deferring_logits(checkpoint("mixtral")[1], 1)
    with opened(tiny_pack("mixtral"), device="cpu", threads=1, deferred_experts=1) as model:
        got = run(model, IDS)
        assert torch.equal(run(model, IDS, [5, 1]), got)
    assert (
        distance(got, expected) < BOUND < distance(cpu_logits(tiny_pack("mixtral"), IDS), expected)
    )
    assert distance(run(reference(tiny_pack("mixtral"), 1), IDS), expected) < BOUND


def test_one_expert_must_stay(tiny_pack):
    with pytest.raises(KtError, match="at most 1"):
        opened(tiny_pack("mixtral"), deferred_experts=2)

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.text.tokenizer import Detokenizer, Tokenizer


def sentencepiece():
    """As Mixtral's: a space in front of the text, and single bytes for unknown characters."""
    pieces = ["</s>", "<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    result = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    result.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    result.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return result


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, pack, pack_with):
    if request.param == "sentencepiece":
        pack = pack_with({"tokenizer.json": sentencepiece().to_str()})
    return Tokenizer(Pack(pack))


def streamed(tokenizer, ids, before=()):
    detokenizer = Detokenizer(tokenizer, before)
    return "".join(map(detokenizer.add, ids))


@given(st.text("a é你🙂\n", min_size=1), st.data())
def test_a_stream_cut_anywhere_gives_whole_characters(tokenizer, text, data):
    ids = tokenizer.encode(text)
    assert streamed(tokenizer, ids) == text
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() in (text, f" {text}")
    assert text.startswith(streamed(tokenizer, ids[: data.draw(st.integers(0, len(ids)))]))


@given(st.lists(st.integers(0, 383)), st.lists(st.integers(0, 383)))
def test_any_ids_can_be_streamed(tokenizer, before, ids):
    ending = tokenizer.encode("a a")
    assert streamed(tokenizer, ids + ending, before).endswith("a a")


def test_a_continuation_keeps_its_space(tokenizer):
    ids, start = tokenizer.encode("a a"), tokenizer.encode("a")
    assert streamed(tokenizer, ids[len(start) :], start) == " a"


def test_stop_ids_come_from_every_source(pack_with):
    files = {
        "generation_config.json": {"eos_token_id": [7, 8]},
        "tokenizer_config.json": {"eos_token": "<s>", "bos_token": "<s>", "add_bos_token": True},
    }
    tokenizer = Tokenizer(Pack(pack_with(files)))
    assert tokenizer.stop_ids == {0, 1, 7, 8, tokenizer.added["<|user|>"]}
    assert tokenizer.encode("a", add_special_tokens=True) == [1, *tokenizer.encode("a")]


@pytest.mark.parametrize("tokenizer", ["bytes"], indirect=True)
@given(st.lists(st.integers(0, 383), max_size=200))
def test_any_bytes_are_streamed_as_the_library_decodes_them(tokenizer, ids):
    ids += tokenizer.encode(".")
    assert streamed(tokenizer, ids) == tokenizer.decode(ids) != streamed(tokenizer, ids[:-1])


def test_invalid_bytes_are_not_held_back_without_end(tokenizer):
    stray = tokenizer.encode("é")[-1]
    assert set(map(Detokenizer(tokenizer).add, [stray] * 100)) == {"\ufffd"}


def test_a_continuation_completes_a_character(tokenizer):
    *start, last = tokenizer.encode("🙂")
    assert streamed(tokenizer, [last], start) == "🙂"


@pytest.mark.parametrize("value", [[[1]], {"content": 5}, {}])
def test_odd_values_in_the_configs_are_passed_over(pack_with, value):
    files = {
        "generation_config.json": {"eos_token_id": value},
        "tokenizer_config.json": {"eos_token": value},
    }
    tokenizer = Tokenizer(Pack(pack_with(files)))
    assert tokenizer.stop_ids == {0, tokenizer.added["<|user|>"]}


def test_a_pack_from_elsewhere_cannot_claim_a_huge_id(pack_with):
    huge = tokenizers.Tokenizer(models.BPE({"a": 0}, [])).to_str().replace('"a":0', '"a":99999999')
    with pytest.raises(KtError, match="token id 99,999,999"):
        Tokenizer(Pack(pack_with({"tokenizer.json": huge})))

"""Rebuilt tokenizers give the ids of tiktoken, transformers and llama.cpp."""

import base64
import json
import random
from functools import cache

import gguf
import pytest
import tiktoken
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import tiny
import tiny_gguf
from ktconvert.sources.bpe import RULES
from ktconvert.sources.gguf.metadata import Metadata
from ktconvert.sources.gguf.tokenizer import Vocabulary
from ktconvert.sources.open import open_gguf
from ktconvert.sources.tiktoken import tokenizer_json
from ktformats.errors import KtError
from tiny_gguf import PROSE

KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def shuffled(seed):
    generator = random.Random(seed)
    starts = (generator.randrange(len(PROSE)) for _ in range(600))
    return "".join(PROSE[start : start + generator.randint(1, 7)] for start in starts)


TEXT = PROSE + shuffled(0)
DECOMPOSED = "cafe\u0301 \u1112\u1161\u11ab \u0928\u092e\u0938\u094d\u0924\u0947 a\u20dd"


@cache
def trained():
    """Trained on unsplit text, so that a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT[i : i + 5] for i in range(len(TEXT))], trainer)
    # No merges lead to this token, so only a rule that takes whole words finds it.
    document = json.loads(tokenizer.to_str())
    document["model"]["vocab"]["Ġunreachable"] = tokenizer.get_vocab_size()
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>", "<|user|>", "<|observation|>"])
    tokenizer.add_tokens(["<think>"])
    return json.loads(tokenizer.to_str())


def vocabulary_file(folder, pre, edit=lambda writer: None):
    writer = gguf.GGUFWriter(folder / f"{pre}.gguf", "llama")
    tiny_gguf.add_vocabulary(writer, trained(), pre)
    edit(writer)
    return tiny_gguf.finish(writer, folder / f"{pre}.gguf")[0]


def files_of(path):
    return Vocabulary(Metadata(tiny_gguf.header(path).metadata, path)).files()


def rebuilt(path):
    return Tokenizer.from_buffer(files_of(path)["tokenizer.json"])


@pytest.fixture(scope="module")
def by_rule(scratch):
    folder = scratch()
    return cache(lambda pre: rebuilt(vocabulary_file(folder, pre)))


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def llama_cpp_ids(path, text):
    options = ("--ids", "--stdin", "--no-bos", "--no-escape", "--log-disable")
    return json.loads(
        tiny_gguf.run_tool("llama-tokenize", "-m", path, *options, stdin=text.encode())
    )


# llama.cpp departs from the originals for Kimi (at capitals) and Granite (at digits).
@pytest.mark.parametrize("pre", ["deepseek-v3", "glm4", "gpt-4o", "minimax-m2", "qwen2"])
def test_ids_are_those_of_llama_cpp(tmp_path, by_rule, pre):
    path, text = vocabulary_file(tmp_path, pre), TEXT + "<think> a<|im_end|>."
    expected = llama_cpp_ids(path, text)
    assert ids(rebuilt(path), text) == expected
    for other in RULES:
        # The Qwens differ only at combining marks, which this text lacks.
        if RULES[other].splits != RULES[pre].splits and {pre, other} != {"qwen2", "qwen35"}:
            assert ids(by_rule(other), text) != expected


@pytest.mark.parametrize(
    ("pre", "name"),
    [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer"), ("refact", "GPT2Tokenizer")],
)
def test_ids_are_those_of_transformers(by_rule, pre, name):
    import transformers

    model, text = trained()["model"], TEXT + DECOMPOSED + " unreachable"
    original = getattr(transformers, name)(
        vocab=model["vocab"], merges=[tuple(m) for m in model["merges"]]
    )
    assert ids(by_rule(pre), text) == original.encode(text)
    assert ids(by_rule("glm4"), text) != original.encode(text)


@pytest.mark.parametrize("pre", RULES)
def test_only_rules_from_tiktoken_take_whole_words(by_rule, pre):
    pieces = ids(by_rule(pre), " unreachable")
    assert (len(pieces) == 1) == (pre in ("glm4", "glm5", "gpt-4o", "kimi-k2"))


@pytest.mark.parametrize("pre", RULES)
def test_text_comes_back(by_rule, pre):
    tokenizer = by_rule(pre)
    assert tokenizer.decode(ids(tokenizer, f"<think>{TEXT}<|im_end|>")) == f"<think>{TEXT}"


def test_qwen35_keeps_combining_marks_in_their_words(by_rule):
    def pieces(pre):
        split = by_rule(pre).pre_tokenizer.pre_tokenize_str
        return [span for _, span in split(DECOMPOSED)]

    from transformers import Qwen3_5Tokenizer

    expected = Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str(DECOMPOSED)
    assert pieces("qwen35") == [span for _, span in expected] != pieces("qwen2")


def test_harmony_stops_at_a_call_but_not_at_the_end_of_a_message():
    tokens = ["a", "<|end|>", "<|return|>", "<|call|>"]
    keys = {"model": "gpt2", "pre": "gpt-4o", "tokens": tokens, "token_type": [1, 3, 3, 3]}
    metadata = Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "m")
    assert Vocabulary(metadata).stop_ids() == [2, 3]


def kimi():
    """The contents of tiktoken.model and tokenizer_config.json, and the oracle."""
    to_byte = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    vocab = trained()["model"]["vocab"]
    ranks = {bytes(map(to_byte.get, token)): rank for token, rank in vocab.items()}
    file = "".join(f"{base64.b64encode(t).decode()} {rank}\n" for t, rank in ranks.items())
    special = {"[BOS]": len(ranks), "<|im_end|>": len(ranks) + 2, "[PAD]": len(ranks) + 255}
    named = {str(i): {"content": text, "special": text != "[PAD]"} for text, i in special.items()}
    special[f"<|reserved_token_{len(ranks) + 1}|>"] = len(ranks) + 1
    oracle = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    return file, {"added_tokens_decoder": named}, oracle


def test_kimi_is_tokenized_as_by_tiktoken(by_rule):
    file, config, oracle = kimi()
    tokenizer = Tokenizer.from_buffer(tokenizer_json(file, config))
    from_gguf = by_rule("kimi-k2")
    for text in (TEXT, DECOMPOSED, " unreachable", "〆々〇〡𠀀⺀a", *map(shuffled, range(1, 9))):
        assert ids(tokenizer, text) == ids(from_gguf, text) == oracle.encode(text)
        assert tokenizer.decode(ids(tokenizer, text)) == text
    marked = " a".join(sorted(oracle.special_tokens_set))
    assert ids(tokenizer, marked) == oracle.encode(marked, allowed_special="all")
    assert tokenizer.decode(ids(tokenizer, "[BOS]a[PAD]")) == "a[PAD]"
    assert ids(by_rule("minimax-m2"), TEXT) != oracle.encode(TEXT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: ["<html>"], "not all a token in base64 and a rank"),
        (lambda lines: lines[1:], "do not count up"),
        (lambda lines: lines[:100], "some bytes have no token"),
        (lambda lines: lines[:-1], "does not fit the special token"),
    ],
)
def test_a_damaged_tiktoken_file(change, message):
    file, config, _ = kimi()
    with pytest.raises(KtError, match=message):
        tokenizer_json("\n".join(change(file.splitlines())), config)


def test_kimi_needs_the_names_of_its_special_tokens():
    with pytest.raises(KtError, match="added_tokens_decoder"):
        tokenizer_json(kimi()[0], {})


def sentencepiece_file(folder):
    """As Mixtral's: byte fallback, and runs of spaces that all share the lowest score."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=600, limit_alphabet=80, show_progress=False)
    tokenizer.train_from_iterator([TEXT.replace("\n", " ")], trainer)
    pieces = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    rows = [
        ("<unk>", 0.0, TokenType.UNKNOWN),
        *((t, 0.0, TokenType.CONTROL) for t in ("<s>", "</s>")),
    ]
    rows += [(f"<0x{byte:02X}>", 0.0, TokenType.BYTE) for byte in range(256)]
    rows += [("▁" * length, -1e9, TokenType.NORMAL) for length in (2, 4, 3, 5, 6)]
    rows += [(piece, -float(rank), TokenType.NORMAL) for rank, piece in enumerate(pieces)]
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_tokenizer_model("llama")
    for add, column in zip(
        (writer.add_token_list, writer.add_token_scores, writer.add_token_types), zip(*rows)
    ):
        add(column)
    writer.add_bos_token_id(1)
    return tiny_gguf.finish(writer, folder / "m.gguf")[0]


def test_sentencepiece_ids_are_those_of_llama_cpp(tmp_path):
    path = sentencepiece_file(tmp_path)
    text = TEXT + "".join(" " * length + "x" for length in range(20))
    assert ids(rebuilt(path), text) == llama_cpp_ids(path, text)


def test_sentencepiece_adds_its_leading_space_as_transformers_does(tmp_path):
    from transformers import LlamaTokenizer

    tokenizer = rebuilt(sentencepiece_file(tmp_path))
    model = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    original = LlamaTokenizer(vocab=model["vocab"], merges=merges, add_bos_token=True)
    for text in ("e", " e", "  e", "e</s>e", "<s> [INST] e", TEXT):
        assert tokenizer.encode(text).ids == original.encode(text)
    assert tokenizer.decode(ids(tokenizer, TEXT)) == TEXT


@pytest.mark.parametrize(
    ("pre", "stops"),
    [
        ("qwen2", ["<|im_end|>", "<|endoftext|>"]),
        ("glm4", ["<|im_end|>", "<|endoftext|>", "<|user|>", "<|observation|>"]),
    ],
)
def test_stop_ids_that_the_file_does_not_declare(tmp_path, pre, stops):
    numbers = {token["content"]: token["id"] for token in trained()["added_tokens"]}

    def declare(writer):
        writer.add_eos_token_id(numbers["<|im_end|>"])
        writer.add_eom_token_id(7)
        writer.add_sampling_temp(0.6)

    settings = json.loads(
        files_of(vocabulary_file(tmp_path, pre, declare))["generation_config.json"]
    )
    first, *others = map(numbers.get, stops)
    assert settings == {"eos_token_id": [first, 7, *others], "temperature": 0.6}


def test_transformers_loads_the_small_files(checkpoint, written, tmp_path):
    from transformers import AutoTokenizer

    for name, content in open_gguf(written("granitemoe")).small_files().items():
        (tmp_path / name).write_bytes(content)
    ours, theirs = map(AutoTokenizer.from_pretrained, (tmp_path, checkpoint("granitemoe")[0]))
    chat = [{"role": "user", "content": PROSE}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert (ours.bos_token, ours.eos_token, len(ours)) == (tiny.BOS, tiny.EOS, len(theirs))

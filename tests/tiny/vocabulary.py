"""The tokenizer and chat template that all tiny models share."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 331
EOS, BOS, USER, ASSISTANT = SPECIAL_TOKENS = ["<|end|>", "<|begin|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|assistant|>' if message.role == 'assistant' else '<|user|>' }}"
    "{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@cache
def tokenizer():
    """Byte-level BPE with a few merges. The model's vocabulary is a little larger, as is usual."""
    result = Tokenizer(models.BPE())
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 11,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "Hello there, the router sends each token to a few of the experts, "
        "and then the layer adds their weighted answers to the hidden state."
    )
    result.train_from_iterator([text], trainer)
    return result

"""The most that a model's files may claim. docs/limits.md states these for users."""

MOST_LAYERS, MOST_MTP_LAYERS = 1024, 16
MOST_EXPERTS, MOST_EXPERTS_IN_ALL = 4096, 1 << 18
MOST_SHARDS = 64
LARGEST_VOCAB, LONGEST_CONTEXT = 1 << 22, 1 << 24
# A row's products add up in one int32, which holds 2 ** 17 of them. An MTP layer joins two rows.
WIDEST = 1 << 16
# A setting, its inverse and its square all fit a float32.
SMALLEST_NUMBER, LARGEST_NUMBER = 1e-15, 1e15

# In bytes. Such files are read whole, and take many times their size once parsed.
LARGEST_SETTINGS = 16 << 20
LARGEST_LISTING = 128 << 20  # of every token or every tensor

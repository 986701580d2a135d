"""Maps a checkpoint's tensors to a pack's roles and codecs."""

# The codecs that --to and --dense offer. They are named here so that --help imports nothing.
EXPERT_CODECS = {"amxint4": "int4", "amxint8": "int8"}
DENSE_CODECS = ("bf16", "int8", "int4")

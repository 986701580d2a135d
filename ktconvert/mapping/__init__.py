"""Maps a checkpoint's tensors to a pack's roles and codecs."""

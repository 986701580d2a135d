"""Calibration rounds matrices so that their outputs on a text change least."""

from pathlib import Path

BUILT_IN = Path(__file__).with_name("mix.txt")

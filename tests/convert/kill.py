"""Usage: kill.py SOURCE FOLDER [OLD_PACK]. Leaves conversions in FOLDER that SIGKILL ended.

Each is a fork of this process, which spares it the imports. Without OLD_PACK, 20 are killed at
random file operations. With it, each replaces a copy of that pack and is killed at the next
rename or deletion, so that none of them is left out.
"""

import itertools
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import torch

from ktconvert.convert import convert

source, folder, *old_pack = map(Path, sys.argv[1:])
watched = {"os.rename", "os.remove"} | (set() if old_pack else {"open", "os.truncate"})
events, fatal = itertools.count(), None


def count(event, args):
    if event in watched and str(folder) in str(args[0]) and next(events) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)


def run(output):
    global events
    events = itertools.count()
    convert(source, output, "amxint8", numa=2, threads=2, force=bool(old_pack))


def prepared(name):
    return shutil.copytree(old_pack[0], folder / name) if old_pack else folder / name


torch.set_num_threads(1)
sys.addaudithook(count)
run(prepared("whole"))
points = range(next(events))
shutil.rmtree(folder / "whole")
for point in points if old_pack else random.Random(0).sample(points, 20):
    output = prepared(f"killed-{point}")
    if not (child := os.fork()):
        fatal = point
        run(output)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

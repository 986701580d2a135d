"""Usage: kill.py SOURCE FOLDER OLD_PACK. Leaves conversions in FOLDER that SIGKILL ended.

Each is a fork of this process, which spares it the imports. In FOLDER/new, 20 are killed at random
file operations. In FOLDER/replacing, each replaces a copy of OLD_PACK and is killed at the next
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

source, root, old_pack = map(Path, sys.argv[1:])
events, fatal, watched = itertools.count(), None, set()


def count(event, args):
    if event in watched and str(root) in str(args[0]) and next(events) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)


def run(output, replacing):
    global events, watched
    if replacing:
        shutil.copytree(old_pack, output)
    events = itertools.count()
    watched = {"os.rename", "os.remove"} | (set() if replacing else {"open", "os.truncate"})
    convert(source, output, "amxint8", numa=2, threads=2, force=replacing)


torch.set_num_threads(1)
sys.addaudithook(count)
for folder, replacing in (root / "new", False), (root / "replacing", True):
    run(folder / "whole", replacing)
    points = range(next(events))
    shutil.rmtree(folder / "whole")
    for point in points if replacing else random.Random(0).sample(points, 20):
        if not (child := os.fork()):
            fatal = point
            run(folder / f"killed-{point}", replacing)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

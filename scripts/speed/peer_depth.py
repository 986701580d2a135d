"""Compiles and runs `peer_depth.cpp`."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, cast

import click

Timer = Callable[[int, int, int], float]  # tokens a second, from depth, tokens a step, and steps
LIBRARIES = {
    "ik_llama.cpp": ("common/libcommon.a", "src/libllama.so", "ggml/src/libggml.so"),
    "llama.cpp": tuple(f"bin/lib{name}.so" for name in ("llama-common", "llama", "ggml-base")),
}


def compile_driver(peer: str, source: Path, folder: Path) -> Path:
    """Only the peer's libraries are timed, so it needs no optimisation."""
    program, libraries = folder / f"{peer}-depth", [source / "build" / x for x in LIBRARIES[peer]]
    if missing := [library for library in libraries if not library.exists()]:
        raise click.ClickException(f"{missing[0]} is missing. Build {peer} with shared libraries.")
    command = [
        *("c++", "-std=c++20", "-O0", "-w", "-DNDEBUG", *["-DIK"] * (peer == "ik_llama.cpp")),
        *(f"-I{source / name}" for name in ("common", "include", "ggml/include", "src", "vendor")),
        *map(str, (Path(__file__).with_suffix(".cpp"), *libraries, "-o", program)),
        *(f"-Wl,-rpath,{library.parent}" for library in libraries),
    ]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise click.ClickException(f"The driver does not fit this {peer}:\n{done.stderr[-2000:]}")
    return program


@contextmanager
def running(*command: object) -> Iterator[Timer | None]:
    """Gives None if the peer lacks the file's family."""
    words, pipe = list(map(str, command)), subprocess.PIPE
    with (
        TemporaryDirectory() as scratch,  # for the peer's log files
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            words, stdin=pipe, stdout=pipe, stderr=log, cwd=scratch, errors="replace"
        ) as process,
    ):

        def answer() -> float | None:
            for line in cast(IO[str], process.stdout):
                if line.startswith("rate "):
                    return float(line.split()[1])
            process.wait()
            log.seek(0)
            if "unknown model architecture" in (text := log.read()):
                return None
            raise click.ClickException(f"{' '.join(words)} failed:\n{text[-2000:]}")

        def timer(depth: int, tokens: int, steps: int) -> float:
            print(depth, tokens, steps, file=process.stdin, flush=True)
            return cast(float, answer())

        yield None if answer() is None else timer

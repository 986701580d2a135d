"""The wheel: what it holds, what it declares, and that it works with no compiler."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import ktruntime
from paths import ROOT

PACKAGES = [ROOT / p for p in ("ktconvert", "ktruntime", "kernels/ktkernels", "formats/ktformats")]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IMPORT = re.compile(r"(?m)^ *(?:import (\w+)[\w.]*(?: as |  #|$)|from (\w+)[\w.]* import )")
BUILD = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
LITTER = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def litter(folder, names):
    packs = {name for name in names if name.endswith("pack") and Path(folder) == ROOT}
    return LITTER(folder, names) | packs


@pytest.fixture(scope="module")
def installed(scratch):
    """The unpacked wheel. It is built from a copy, since building leaves files behind."""
    source, site = shutil.copytree(ROOT, scratch() / "source", ignore=litter), scratch()
    built = subprocess.run([sys.executable, "-c", BUILD], cwd=source, capture_output=True)
    assert built.returncode == 0, built.stderr.decode()
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        wheel.extractall(site)
    return site


def files(folder, base):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(base)) for path in found if path.is_file()}


def test_the_wheel_holds_the_packages_with_their_data_and_nothing_else(installed):
    (metadata,) = installed.glob("*.dist-info")
    sources = {name for package in PACKAGES for name in files(package, package.parent)}
    assert files(installed, installed) - files(metadata, installed) == sources
    assert "Apache License" in (metadata / "licenses/LICENSE").read_text()


def imported(path):
    return map("".join, IMPORT.findall(path.read_text()))


def plain(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def test_the_dependencies_are_what_the_source_imports():
    modules = {name for folder in PACKAGES for p in folder.rglob("*.py") for name in imported(p)}
    modules -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    # Python has zstd, as `compression.zstd`, from 3.14 on.
    owners = packages_distributions() | {"backports": ["backports.zstd"], "compression": []}
    declared = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["gpu"]
    assert {plain(name) for m in modules for name in owners[m]} == set(map(plain, declared))
    assert all(">=" in requirement for requirement in declared)


@pytest.mark.longest
def test_the_wheel_converts_and_answers_with_no_compiler_and_no_home(
    installed, checkpoint, tmp_path
):
    def run(command, *arguments, **variables):
        code = f"import {command}.cli as cli; print(cli.__file__); cli.main()"
        bare = {"PATH": "", "PYTHONPATH": installed, "CUDA_VISIBLE_DEVICES": "", **variables}
        line = [sys.executable, "-c", code, *arguments, "--threads", "1"]
        result = subprocess.run(line, cwd=tmp_path, env=bare, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        module, _, output = result.stdout.partition("\n")
        assert installed in Path(module).parents
        return output, result.stderr

    source = checkpoint("qwen3_moe")[0]
    _, log = run("ktconvert", source, "--to", "amxint8", HOME=os.devnull, TMPDIR=tmp_path)
    assert "XDG_CACHE_HOME" in log and "Compiling kernels" in log

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "pack").iterdir()}

    before = stamps()
    with ktruntime.load(tmp_path / "pack", threads=1) as engine:
        ids = engine.generate(engine.tokenizer.encode("Hello"), max_tokens=5, temperature=0)
        expected = engine.tokenizer.decode(ids)

    # The second start finds the first one's kernels, and leaves the pack as it is.
    kept = {name: value for name, value in os.environ.items() if re.search("HOME|TMP|^KT", name)}
    flags = "--raw", "--max-tokens", "5", "--temperature", "0"
    answer, log = run("ktruntime", "generate", "pack", "Hello", *flags, **kept)
    assert answer.strip() == expected.strip() != ""
    assert "Compiling" not in log and stamps() == before

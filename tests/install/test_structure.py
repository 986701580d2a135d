"""Code asks a block or a codec, or looks it up in a table. It never tests which one it has."""

import ast
import re

import pytest

from ktformats.blocks.block import Mixer
from ktformats.codecs import CODECS
from ktruntime.backends.attention_probes import PROBES
from ktruntime.backends.cuda.attention_memory import PEAKS
from ktruntime.model.layers.layer import MODULES
from paths import ROOT

FORMATS = ROOT / "formats/ktformats"
QUANTIZED = {name for name, codec in CODECS.items() if codec.quantized}
OWNERS = {  # of the classes, and of the codecs' constants
    name: path
    for path in (*FORMATS.glob("blocks/*.py"), *FORMATS.glob("codecs/*.py"))
    for name in re.findall(r"(?m)^class (\w+)", path.read_text())
} | dict.fromkeys(map(str.upper, QUANTIZED), FORMATS / "codecs/__init__.py")


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def operands(node):
    """What the node tests a value against."""
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, classes]):
            return list(ast.walk(classes))
        case ast.MatchClass(cls=one) | ast.MatchValue(value=one):
            return [one]
        case ast.Compare(left=left, comparators=others):
            return [one for side in (left, *others) for one in getattr(side, "elts", [side])]
    return []


def class_tests(source, path=None):
    tests = ast.Call | ast.MatchClass | ast.MatchValue | ast.Compare
    for node in (node for node in ast.walk(ast.parse(source)) if isinstance(node, tests)):
        against = operands(node)
        texts = {one.value for one in against if isinstance(one, ast.Constant)}
        by_name = texts & QUANTIZED and "codec" in ast.unparse(node)
        if by_name or any(OWNERS.get(name_of(one), path) != path for one in against):
            yield f"{path}:{node.lineno}"


def test_no_block_or_codec_is_tested_for_outside_its_own_file():
    packages = "ktconvert", "ktruntime", "kernels", "formats"
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    users = [path for path in paths if re.search("blocks|codec", path.read_text())]
    assert [place for path in users for place in class_tests(path.read_text(), path)] == []


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(mixer, Gqa | str)",
        "type(ffn) is moe.Moe",
        "match mixer:\n case Mla(): pass",
        "codec in (INT4, None)",
        "codec.name == 'nvfp4'",
    ],
)
def test_such_a_test_would_be_found(source):
    assert list(class_tests(source))


def test_every_kind_of_attention_has_a_self_check_and_a_workspace():
    mixers = {kind for kind in MODULES if issubclass(kind, Mixer)}
    assert {kind for kind in mixers if kind.recurrent is Mixer.recurrent} == {*PROBES} == {*PEAKS}

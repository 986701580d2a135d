import json
import shutil
from html.parser import HTMLParser

import pytest
import torch

from ktconvert.verify.findings import ExpertFinding, Findings, LayerFinding
from ktconvert.verify.report import verdict, write_report
from ktconvert.verify.streaming import StreamedExperts
from ktformats.pack.reader import Pack
from ktruntime.text.sample_text import sample_ids
from pack_edits import edit_manifest, exchange, flip_byte

MARKUP = '"><script>alert(1)</script><img src=x>{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.plots = "", {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert not attributes.keys() & {"src", "href"} and tag not in ("script", "link", "img")
        if tag == "svg":
            self.bars = self.plots.setdefault(attributes.get("aria-label"), [])
        if tag == "rect" and attributes["class"] == "outer":
            self.bars.append(float(attributes["height"]))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(ktconvert, tmp_path):
    def make(pack, *args, status=0):
        options = ("--report", tmp_path / "out.html", "--json", "--no-card")
        result = ktconvert("verify", pack, *options, *args, status=status)
        return Page(tmp_path / "out.html"), json.loads(result.stdout)

    return make


@pytest.fixture
def pack(tiny_pack, big_tmp_path):
    return shutil.copytree(tiny_pack("mixtral", "amxint4"), big_tmp_path / "pack")


def test_the_plots_show_the_findings(report, pack, checkpoint):
    page, facts = report(pack, "--against", checkpoint("mixtral")[0])
    assert "The pack is sound" in page.text and f"{facts['kld']:.4f}" in page.text
    errors = [layer["error"] for layer in facts["layers"]]
    changed = [1 - layer["route_agreement"] for layer in facts["layers"][:-1]]
    for name, values in {"Error per layer": errors, "Changed routes per layer": changed}.items():
        heights = page.plots[name]
        assert heights == pytest.approx([heights[0] * v / values[0] for v in values], rel=0.01)
    assert len(page.plots["Distribution of KL divergence"]) > 3
    assert facts["worst_experts"][0]["error"] == facts["tensor_errors"]["int4"]
    assert "Not measured" not in page.text and "url(" not in page.text


def test_routes_are_the_pack_s_own_against_those_of_transformers(
    report, pack, checkpoint, monkeypatch
):
    source, oracle = checkpoint("mixtral")
    ids, given, submit = sample_ids(Pack(pack), 512), [], StreamedExperts.submit
    monkeypatch.setattr(StreamedExperts, "submit", lambda *a: given.append(a[2].ids) or submit(*a))
    _, facts = report(pack, "--against", source)
    with torch.no_grad():
        logits = oracle(torch.tensor([ids]), output_router_logits=True).router_logits
    # Each layer's experts run on the reference's routes, and then on the pack's own.
    for layer, theirs, ours in zip(facts["layers"], logits, given[1::2]):
        pairs = zip(theirs.topk(2).indices.tolist(), ours.tolist())
        shared = sum(len(set(a) & set(b)) for a, b in pairs) / (2 * len(ids))
        assert layer["route_agreement"] == pytest.approx(shared, abs=0.002)
    assert facts["layers"][1]["route_agreement"] < 0.995


def test_without_a_source_names_stay_text(report, pack, short_text):
    edit_manifest(pack, source={"name": MARKUP, "format": "safetensors"})
    page, _ = report(pack.rename(pack.with_name("<img src=x>")), "--text", short_text)
    assert "its accuracy is unknown" in page.text and page.text.count("Not measured") == 3
    assert page.text.count(MARKUP) == 2 and "Verification of <img src=x>" in page.text


def test_a_failed_pack(report, pack, checkpoint):
    exchange(pack / "layer-001.experts-0.safetensors", "3.gate", "3.up")
    page, facts = report(pack, "--against", checkpoint("mixtral")[0], status=1)
    assert "Do not use this pack" in page.text and facts["faults"][0] in page.text
    assert (facts["worst_experts"][0]["part"], facts["worst_experts"][0]["expert"]) == (
        "layer-001",
        3,
    )
    for name in ("tokenizer.json", "config.json"):  # both are read before the other checksums
        flip_byte(pack / name)
        assert "Do not use this pack" in report(pack, status=1)[0].text


def test_a_fault_that_is_not_the_pack_s(report, pack, editable):
    ((source := editable("mixtral")) / "tokenizer.json").unlink()
    for arguments, fault in [
        ([pack / "typo"], "is not a folder"),
        ([pack, "--against", pack / "typo"], "does not exist"),
        ([pack, "--against", source], "neither tokenizer.json"),
        ([pack, "--text", pack / "typo.txt"], "typo.txt: No such file"),
        ([pack, "--reference", pack / "typo.npz"], "typo.npz: No such file"),
    ]:
        page, facts = report(*arguments, status=1)
        assert "could not be checked" in page.text and fault in page.text
        assert fault in facts["faults"][0] and "files" not in facts


def test_every_string_is_escaped_and_extreme_figures_are_drawn(tmp_path):
    found = Findings([MARKUP] * 20, [MARKUP], MARKUP, "source", kernels=MARKUP, tokens=4)
    found.layers = [LayerFinding(MARKUP, 1e9, 0.0, 1.0)]
    found.worst_experts, found.divergences = [ExpertFinding(MARKUP, 0, 0.0)], [-1e-9, 0.0, 1e4]
    write_report(tmp_path / "out.html", tmp_path, found)
    assert "And 8 more." in Page(tmp_path / "out.html").text


@pytest.mark.parametrize(
    ("kld", "words"), [(0.003, "very close"), (0.04, "and close"), (0.5, "unlike")]
)
def test_the_verdict_follows_the_divergence(kld, words):
    assert words in verdict(Findings(kld=kld, top_token_agreement=0.9))[1]


def test_a_bad_destination_is_refused_first(ktconvert, pack):
    for path in (pack / "config.json", pack / "absent" / "out.html", pack):
        assert not ktconvert("verify", pack, "--report", path, status=1).stdout

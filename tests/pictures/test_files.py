"""DOT and Perfetto files say what was priced, and hold a model's text only as text."""

import itertools
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from parcomp import ParcompError
from parcomp.pictures import dump, write
from tests.pictures.priced import AWKWARD

TITLE, SPELLED = "".join(AWKWARD), "".join(AWKWARD.values())


def written(path, priced, title="a title"):
    write(path, *priced, title)
    return path.read_text(encoding="utf-8")


def test_a_trace_has_the_estimates_times_and_memory(llama, tmp_path):
    timeline, memory = llama[1].timeline, llama[1].memory
    events = json.loads(written(tmp_path / "a.json", llama))["traceEvents"]
    tracks = {
        x["args"]["name"]: [y for y in events if y["ph"] == "X" and y["tid"] == x["tid"]]
        for x in events
        if x["name"] == "thread_name"
    }
    for name, slices in tracks.items():
        taken = [x.stop - x.start for task, x in timeline.intervals.items() if task.stream == name]
        expected = timeline.exposed_comm_s if name == "exposed" else sum(taken)
        assert expected and sum(x["dur"] for x in slices) / 1e6 == pytest.approx(expected, rel=1e-2)
        slices.sort(key=lambda x: x["ts"])
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    assert [x["name"] for x in tracks["host"]] == ["offload model.layers.0", "reload model.layers.0"]
    assert "over 8 shard ranks, across 2 nodes" in tracks["gather"][0]["args"]["transfers"][0]
    counters = [x for x in events if x["ph"] == "C"]
    assert [x["ts"] for x in counters] == sorted(x["ts"] for x in counters)
    assert max(sum(x["args"].values()) for x in counters) == memory.peak


def test_names_stay_text_in_a_trace(awkward, tmp_path):
    events = json.loads(written(tmp_path / "a.json", awkward, TITLE))["traceEvents"]
    assert events[0]["args"]["name"] == f"{SPELLED}, predicted"
    assert f"forward {SPELLED}.0" in {event["name"] for event in events}


def test_dot_shows_layouts_and_placements(llama, tmp_path):
    text = written(tmp_path / "a.dot", llama)
    assert "q: fp32[batch, seq, 2, 16], 2 KiB, split 2, keep" in text
    assert re.search(r"hidden: [^\"]*, 2 KiB, rows, offload", text)
    assert re.search(r"gated: [^\"]*, split 2, recompute", text)


def test_names_stay_inside_dots_strings(awkward, tmp_path):
    outside = re.sub(r'"([^"\\\n]|\\.)*"', "", written(tmp_path / "a.dot", awkward, TITLE))
    assert re.fullmatch(r"([\w\s=,;\[\]{}]|->)*", outside, re.ASCII)
    assert outside.count("->") == sum(len(box.reads) for x in awkward[0].passes["reuse"] for box in x.boxes)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_names_as_they_are_spelled(awkward, llama, tmp_path):
    def drawn(priced):
        write(tmp_path / "a.dot", *priced, TITLE)
        done = subprocess.run(["dot", "-Tsvg", tmp_path / "a.dot"], capture_output=True, check=True)
        assert not done.stderr
        return {x.text for x in ElementTree.fromstring(done.stdout).findall(".//{*}text")}

    assert {SPELLED, *(f"{name}.weight" for name in AWKWARD.values())} <= drawn(awkward)
    assert "model.layers.0.mlp.down_proj" in drawn(llama)


def test_names_add_no_markup_to_a_page(awkward, llama, tmp_path):
    plain, odd = written(tmp_path / "a.html", llama), written(tmp_path / "b.html", awkward, TITLE)
    assert re.findall(r"<[^\s>]*", odd) == re.findall(r"<[^\s>]*", plain)


def test_a_dump_stays_in_its_folder(awkward, tmp_path):
    paths = dump(tmp_path / "new" / "folder", f"../{TITLE}" * 9, *awkward, TITLE)
    assert sorted(paths) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert {path.parent for path in paths} == {tmp_path / "new" / "folder"}
    assert [path.suffix for path in paths] == [".py", ".html", ".dot", ".json"]
    assert paths[0].read_text() == awkward[2]


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.png", "must end in .html"), ("absent/a.dot", "No such file"), ("folder.dot", "Is a directory")],
)
def test_a_bad_path_is_refused(awkward, tmp_path, name, message):
    (tmp_path / "folder.dot").mkdir()
    with pytest.raises(ParcompError, match=message):
        write(tmp_path / name, *awkward, "a title")


def test_a_failed_write_leaves_the_old_file(awkward, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.dot").write_text("old")
    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(ParcompError, match="No space left"):
        write(tmp_path / "a.dot", *awkward, "a title")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

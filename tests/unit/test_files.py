"""The readers of resource files, strategy files, manifests and messages."""

import codecs
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from autodist_ray.api import cli
from autodist_ray.checkpoint import files, manifest, state
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.comm import wire
from autodist_ray.errors import CheckpointError, ConfigError, MessageError, StrategyError
from autodist_ray.strategy import ResourceSpec, Strategy, resource_file

DATA = Path(__file__).parents[1] / "data"
YAML = """nodes:
  - address: 10.0.0.1
    chief: true
    gpus: [0, 1]
  - address: 10.0.0.2
    ssh_config: a
ssh:
  a: {port: 22}
"""
STRATEGY = Strategy.deserialize(path=DATA / "strategy-v1")
SAVED_AS = {
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: ("# mine\n" + text.replace("\n", "  # note\n")).encode(),
    "letter case": lambda text: (
        text.replace("true", "TRUE").replace("chief", "Chief").replace("sync:", "Sync:").encode()
    ),
    "quoted numbers": lambda text: (
        text.replace("[0, 1]", "['0', \"1\"]").replace("staleness: 2", 'staleness: "2"').encode()
    ),
}


def mutations(valid):
    """Any bytes at all, and the valid ones with a few changed, dropped or added."""
    edit = st.tuples(
        st.integers(0, len(valid)),
        st.integers(0, 12),
        st.binary(max_size=4) | st.text("[]{}:-&*!\"'\n ", max_size=4).map(str.encode),
    )

    def apply(edits):
        data = valid
        for at, dropped, added in edits:
            data = data[:at] + added + data[at + dropped :]
        return data

    return st.binary(max_size=200) | st.lists(edit, min_size=1, max_size=3).map(apply)


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_read_the_same_however_they_are_saved(tmp_path, way):
    (tmp_path / "hosts").write_bytes(SAVED_AS[way](YAML))
    assert ResourceSpec(tmp_path / "hosts").replicas == ["10.0.0.1:GPU:0", "10.0.0.1:GPU:1", "10.0.0.2:CPU:0"]
    for strategy in (STRATEGY, Strategy.deserialize(path=DATA / "strategy-v1-additions")):
        assert Strategy.from_bytes(SAVED_AS[way](str(strategy))) == strategy


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (YAML.replace("gpus", "gpu"), r"nodes\[0\]: unknown key 'gpu'. Did you mean 'gpus'"),
        (YAML.replace("[0, 1]", "2"), r"nodes\[0\].gpus must list"),
        (YAML.replace("chief: true", "chief: true\n    chief: false"), "'chief' is repeated"),
        (YAML.replace("true", "false"), "exactly one node must have"),
        ("[" * 10_000, "nested deeper"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "more than the limit",
        ),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=range(7),
)
def test_a_bad_resource_file_is_named_with_its_key_and_cause(tmp_path, text, cause):
    (tmp_path / "hosts.yml").write_text(text)
    with pytest.raises(ConfigError, match=f"hosts.yml: .*{cause}"):
        ResourceSpec(tmp_path / "hosts.yml")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (str(STRATEGY).replace("staleness", "stalenes").encode(), "stalenes"),
        (STRATEGY.to_bytes()[:-5], "cut short"),
        (b"node_config {" + b"part_config {" * 5000, "nested deeper"),
        (b"", "no variable and no replica"),
    ],
    ids=range(4),
)
def test_a_bad_strategy_file_is_named_with_its_cause(tmp_path, capsys, data, cause):
    (tmp_path / "plan").write_bytes(data)
    assert cli.main(["explain", str(tmp_path / "plan")]) == 1
    error = capsys.readouterr().err
    assert "plan: " in error
    assert cause in error


def test_strategy_format_1_still_opens_whole(capsys):
    assert cli.main(["explain", str(DATA / "strategy-v1")]) == 0
    assert capsys.readouterr().out.splitlines()[:5] == [
        "Replicas (2): 10.0.0.1:GPU:0, 10.0.0.2:CPU:0",
        "",
        "variable        parts  kept in step by",
        "table:0         2,1    PS on 10.0.0.1 (proxy, staleness 2) x1; PS on 10.0.0.2 (asynchronous) x1",
        "dense/kernel:0  1      all-reduce (group 3, RING, HorovodCompressorEF)",
    ]


def test_a_strategy_with_our_additions_still_opens_whole(capsys):
    assert cli.main(["explain", str(DATA / "strategy-v1-additions")]) == 0
    assert capsys.readouterr().out.splitlines()[1:6] == [
        "XLA compiles the step.",
        "",
        "variable  parts  kept in step by",
        "W:0       1      all-reduce (group 0, factors)",
        "V:0       1      all-reduce (group 0, PowerSGDCompressor)",
    ]


@given(mutations(YAML.encode()))
def test_any_bytes_give_hosts_or_our_error(data):
    try:
        nodes = resource_file.parse_nodes(resource_file.load_yaml(data))
    except ConfigError:
        return
    assert sum(node.chief for node in nodes) == 1


@given(mutations(STRATEGY.to_bytes()) | mutations(str(STRATEGY).encode()))
def test_any_bytes_give_a_strategy_or_our_error(data):
    try:
        strategy = Strategy.from_bytes(data)
    except StrategyError:
        return
    assert strategy.copy() == strategy


@given(mutations((DATA / "checkpoint-v1/manifest.json").read_bytes()))
def test_any_bytes_give_the_true_manifest_or_our_error(data):
    try:
        decoded = manifest.decode(data)
    except CheckpointError:
        return
    assert decoded == manifest.decode((DATA / "checkpoint-v1/manifest.json").read_bytes())


@given(mutations(wire.encode(wire.Message(1, wire.Tag(2, 3, 4), [np.ones((2, 3)), np.arange(3)]))[0]))
def test_any_bytes_give_a_message_or_our_error(data):
    try:
        message = wire.decode([data])
    except MessageError:
        return
    assert wire.encode(message) == [data]


def test_a_message_over_the_limit_is_refused():
    with pytest.raises(MessageError, match="over the limit"):
        wire.encode(wire.Message(0, wire.Tag(1), [np.broadcast_to(np.float32(0), 2**32)]))


@given(
    shapes=st.lists(arrays.array_shapes(min_dims=0, min_side=0, max_side=6), min_size=1, max_size=4),
    dtype=st.sampled_from(["float32", "bfloat16", "int64", "complex64", "bool"]),
    limit=st.integers(1, 200),
)
def test_any_tensors_come_back_from_a_checkpoint(tmp_path_factory, shapes, dtype, limit):
    folder = tmp_path_factory.mktemp("checkpoint")
    entries = {f"model/{i}": state.Entry(f"model/{i}", shape, dtype) for i, shape in enumerate(shapes)}
    tensors = {
        key: np.arange(np.prod(e.shape)).reshape(e.shape).astype(state.numpy_dtype(dtype)) for key, e in entries.items()
    }
    rows = lambda span: tensors[span.entry.key][slice(span.start, span.stop) if span.entry.shape else ...]
    stream = (
        [state.Block(span.entry.key, span.start, rows(span)) for span in spans]
        for spans in state.batches(entries.values(), limit)
    )
    files.write(Folder.at(folder), manifest.Header("builtin", 0, list(entries.values()), []), stream)
    np.testing.assert_equal(state.whole_tensors(files.Reader(folder).stream(entries), entries), tensors)


def write_numbers(folder, value, between=lambda: None):
    entries = [state.Entry(f"model/{i}", (2,), "float32") for i in range(2)]

    def stream():
        for entry in entries:
            yield [state.Block(entry.key, 0, np.full(2, value, "float32"))]
            between()

    files.write(Folder.at(folder), manifest.Header("builtin", 0, entries, []), stream())


def test_two_saves_of_one_name_at_once_leave_one_whole_checkpoint(tmp_path):
    write_numbers(tmp_path, 1, between=lambda: write_numbers(tmp_path, 2))
    reader = files.Reader(tmp_path)
    assert [block.values.tolist() for batch in reader.stream({"model/0", "model/1"}) for block in batch] == [[1, 1]] * 2
    assert len(list(tmp_path.iterdir())) == 3


def _replace_part(content, folder, data):
    (folder / content["parts"][0]["name"]).write_bytes(data)
    content["parts"][0].update(size=len(data), sha256=hashlib.sha256(data).hexdigest())


FORGERIES = {
    "step is -3": lambda content, folder: content.update(step=-3),
    "step is inf": lambda content, folder: content.update(step=float("inf")),
    "position in the data is -1": lambda content, folder: content["replicas"][0].update(position=[[0, -1]]),
    "not the safetensors file": lambda content, folder: _replace_part(content, folder, b"text"),
    "it has 1073741824 bytes": lambda content, folder: os.truncate(folder / content["parts"][0]["name"], 1 << 30),
    "larger than its tensors": lambda content, folder: content["parts"][0].update(size=1 << 30),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_a_manifest_with_right_checksums_is_still_checked(tmp_path, message):
    folder = Path(shutil.copytree(DATA / "checkpoint-v1", tmp_path / "copy"))
    document = json.loads((folder / "manifest.json").read_text())
    FORGERIES[message](document["content"], folder)
    (folder / "manifest.json").write_text(json.dumps({**document, "sha256": manifest._digest(document["content"])}))
    with pytest.raises(CheckpointError, match=message):
        files.Reader(folder).verify()

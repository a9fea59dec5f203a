"""Tensor files as people really save them."""

import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load, save


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name], strict=True)


def save_npy(attnctl, tensors, version=None):
    for name, x in tensors.items():
        with open(attnctl.directory / f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, x, version)
    return [f"{name}={name}.npy" for name in tensors]


def rewrite_header(blob, edit):
    (length,) = struct.unpack_from("<Q", blob)
    header = edit(blob[8 : 8 + length].rstrip())
    return struct.pack("<Q", len(header)) + header + blob[8 + length :]


def test_metadata_and_extra_tensors(attnctl, qkv):
    extras = {
        "weights": np.zeros(3),
        "step": np.arange(2, dtype=np.uint16),
        "\x1b[31m": np.zeros(0, np.float32),
    }
    name = attnctl.save(qkv | extras, "extras.safetensors", metadata={"format": "pt"})
    assert_same(attnctl.submit(name), attnctl.submit(qkv))
    note = attnctl.run("submit", name).stderr
    assert "not using" in note and "weights" in note and "\x1b" not in note


@pytest.mark.parametrize("padding", [b"", b" ", b" " * 1000, b"\0" * 3])
def test_padded_header_and_unaligned_data(attnctl, qkv, padding):
    (attnctl.directory / "padded").write_bytes(rewrite_header(save(qkv), lambda header: header + padding))
    assert_same(attnctl.submit("padded"), attnctl.submit(qkv))


@pytest.mark.parametrize("names", ["query key value", "Q K V", "Query KEY vAlUe"])
def test_other_names(attnctl, qkv, names):
    assert_same(attnctl.submit(dict(zip(names.split(), qkv.values(), strict=True))), attnctl.submit(qkv))


def test_attn_mask_is_a_mask_or_a_bias_by_its_type(attnctl, qkv, normal):
    bias = normal(9, 13)
    assert_same(attnctl.submit(qkv | {"attn_mask": bias}), attnctl.submit(qkv | {"bias": bias[None, None]}))
    assert_same(attnctl.submit(qkv | {"attn_mask": bias > 0}), attnctl.submit(qkv | {"mask": bias > 0}))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64])
def test_integer_mask(attnctl, qkv, normal, dtype):
    mask = normal(9, 13) > 0
    assert_same(attnctl.submit(qkv | {"mask": mask.astype(dtype)}), attnctl.submit(qkv | {"mask": mask}))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("hidden", [-1, -128])
def test_additive_mask_of_integers(attnctl, qkv, dtype, hidden):
    mask = {"attn_mask": np.where(np.tri(9, 13), 0, hidden).astype(dtype, order="F")}
    assert "entry 1 is negative" in attnctl.refusal("submit", attnctl.save(qkv | mask))
    assert "entry 1 is negative" in attnctl.refusal("submit", attnctl.save(qkv), *save_npy(attnctl, mask))


@pytest.fixture
def either_way(normal):
    return {name: normal(1, 8, 16, 32) for name in "qkv"}


@pytest.mark.parametrize("metadata", [{"layout": "bhsd"}, {"Layout": "BHSD"}, {"qkv_layout": "[B, H, S, D]"}])
def test_layout_in_the_metadata(attnctl, either_way, metadata):
    name = attnctl.save(either_way, "marked", metadata=metadata)
    assert_same(attnctl.submit(name), attnctl.submit(either_way, "--layout=bhsd"))
    assert_same(attnctl.submit(name, "--ignore-metadata"), attnctl.submit(either_way))
    assert "another layout than that of --layout" in attnctl.refusal("submit", name, "--layout=bshd")


def test_layouts_of_several_files(attnctl, either_way):
    q = attnctl.save({"q": either_way["q"]}, "first", metadata={"layout": "bhsd"})
    kv = {name: either_way[name] for name in "kv"}
    mask = attnctl.save({"mask": np.ones((1, 1, 1, 1), bool)}, "mask", metadata={"layout": "bshd"})
    assert_same(attnctl.submit(q, kv, mask), attnctl.submit(either_way, mask, "--layout=bhsd"))
    for layout, cause in (("bshd", "than that of first"), ("sbhd", "neither")):
        assert cause in attnctl.refusal("submit", q, attnctl.save(kv, metadata={"layout": layout}))


def test_layouts_that_cannot_be_applied(attnctl, either_way):
    name = attnctl.save(either_way, "strided", metadata={"layout": "torch.strided"})
    assert '"torch.strided"' in attnctl.refusal("submit", name)
    assert_same(attnctl.submit(name, "--layout=bshd"), attnctl.submit(either_way))
    packed = {name: x[0] for name, x in either_way.items()} | {"cu_seqlens": np.array([0, 8])}
    assert "heads first" in attnctl.refusal("submit", attnctl.save(packed, metadata={"layout": "bhsd"}))


@pytest.mark.parametrize(
    ("key", "unset", "value", "flag"),
    [
        ("is_causal", "False", "True", "--causal"),
        ("causal", "0", "1", "--causal"),
        ("softmax_scale", "None", "0", "--scale=0"),
        ("window_size", "(-1, -1)", "(-1, 0)", "--window=-1,0"),
        ("dropout_p", "0.0", "0.5", "--dropout=0.5"),
    ],
)
def test_options_in_the_metadata(attnctl, qkv, key, unset, value, flag):
    assert_same(attnctl.submit(attnctl.save(qkv, "unset", metadata={key: unset})), attnctl.submit(qkv))
    name = attnctl.save(qkv, "set", metadata={key: value})
    assert "pass " + flag.split("=")[0] in attnctl.refusal("submit", name)
    assert_same(attnctl.submit(name, flag), attnctl.submit(qkv, flag))


def test_file_that_was_copied_as_text(attnctl, qkv):
    save_npy(attnctl, qkv)
    for name in (attnctl.save(qkv), "q.npy"):
        path = attnctl.directory / name
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        assert "copied as text" in attnctl.refusal("submit", name)


def test_half_precision_slopes_and_sinks(attnctl, qkv, normal):
    halves = {"alibi_slopes": abs(normal(4)), "sinks": normal(4)}
    singles = {
        "alibi": halves["alibi_slopes"].astype(np.float32),
        "sinks": halves["sinks"].astype(np.float32),
    }
    assert_same(attnctl.submit(qkv | halves), attnctl.submit(qkv | singles))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4"])
def test_npy(attnctl, qkv, version, order, dtype):
    files = save_npy(attnctl, {name: x.astype(dtype, order=order) for name, x in qkv.items()}, version)
    assert_same(
        attnctl.submit(*files), attnctl.submit({name: x.astype(dtype[1:]) for name, x in qkv.items()})
    )


def test_npy_named_by_its_stem_beside_safetensors(attnctl, qkv):
    save_npy(attnctl, {"query": qkv["q"]})
    assert_same(attnctl.submit("query.npy", {"k": qkv["k"], "v": qkv["v"]}), attnctl.submit(qkv))


@pytest.mark.parametrize("dtype", ["<i8", ">i8", ">i4"])
def test_wide_sequence_offsets(attnctl, qkv, dtype):
    rows = {name: x[0] for name, x in qkv.items()}
    offsets = {"cu_seqlens_q": np.array([0, 2, 9], np.int32), "cu_seqlens_k": np.array([0, 7, 13], np.int32)}
    files = save_npy(attnctl, {name: x.astype(dtype) for name, x in offsets.items()})
    assert_same(attnctl.submit(rows, *files), attnctl.submit(rows | offsets))


def test_offset_that_int32_cannot_hold(attnctl, qkv):
    name = attnctl.save({name: x[0] for name, x in qkv.items()} | {"cu_seqlens": np.array([0, 2**32 + 9])})
    assert "cu_seqlens: entry 1" in attnctl.refusal("submit", name)


def test_three_axes_are_a_batch_of_one(attnctl, qkv, normal):
    qkv["dout"] = normal(1, 9, 4, 16)
    whole = attnctl.submit(qkv)
    assert_same(attnctl.submit({n: x[0] for n, x in qkv.items()}), {n: x[0] for n, x in whole.items()})
    heads_first = attnctl.submit({n: x[0].swapaxes(0, 1) for n, x in qkv.items()}, "--layout=bhsd")
    np.testing.assert_array_equal(heads_first["out"].swapaxes(0, 1), whole["out"][0])


def test_two_axes_are_one_head(attnctl, qkv):
    whole = attnctl.submit({name: x[:, :, :1] for name, x in qkv.items()})
    got = attnctl.submit({name: x[0, :, 0] for name, x in qkv.items()})
    assert_same(got, {"out": whole["out"][0, :, 0], "lse": whole["lse"][0, 0]})


def test_input_from_a_pipe(attnctl, qkv):
    attnctl.run("submit", "/dev/stdin", "-o", "piped", input=save(qkv), text=False)
    assert_same(load((attnctl.directory / "piped").read_bytes()), attnctl.submit(qkv))


def test_float64(attnctl, qkv):
    qkv["k"] = qkv["k"].astype(np.float64)
    for files in ([attnctl.save(qkv)], save_npy(attnctl, qkv)):
        message = attnctl.refusal("submit", *files)
        assert "k is float64" in message and "astype('float32')" in message


def test_pickles_and_other_formats(attnctl, qkv):
    directory = attnctl.directory
    (directory / "old.pt").write_bytes(pickle.dumps(qkv))
    with zipfile.ZipFile(directory / "new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps(qkv))
    np.save(directory / "objects.npy", np.array(qkv, object))
    np.savez(directory / "all.npz", **qkv)
    (directory / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (directory / "text").write_text("0.5, 0.25, 1.0\n")
    (directory / "empty").touch()
    causes = {
        "old.pt": "pickle",
        "new.pt": "pickle",
        "objects.npy": "pickle",
        "all.npz": "unzip",
        "pointer": "git lfs",
        "text": "neither",
        "empty": "empty",
        "absent": "No such file",
        ".": "directory",
    }
    for name, cause in causes.items():
        message = attnctl.refusal("submit", name)
        assert name in message and cause in message


@pytest.mark.parametrize("kept", [7, 30, -1])
def test_cut_off(attnctl, qkv, kept):
    save_npy(attnctl, qkv)
    for name in (attnctl.save(qkv), "q.npy"):
        path = attnctl.directory / name
        path.write_bytes(path.read_bytes()[:kept])
        assert "cut off" in attnctl.refusal("submit", name)


@pytest.mark.parametrize(
    "change",
    [{"shape": [2**62, 4]}, {"shape": [-1]}, {"shape": [1] * 9}, {"shape": [3]}, {"data_offsets": [8, 0]}],
)
def test_header_that_lies(attnctl, qkv, change):
    def edit(text):
        header = json.loads(text)
        return json.dumps(header | {"v": header["v"] | change}).encode()

    (attnctl.directory / "lies").write_bytes(rewrite_header(save(qkv), edit))
    assert " v" in attnctl.refusal("submit", "lies")


def test_shapes_that_suggest_the_other_layout(attnctl, qkv, normal):
    heads_first = attnctl.save({name: x.swapaxes(1, 2) for name, x in qkv.items()}, "bhsd")
    assert "--layout=bhsd" in attnctl.refusal("submit", heads_first)
    assert "--layout=bshd" in attnctl.refusal("submit", attnctl.save(qkv), "--layout=bhsd")

    valid_either_way = attnctl.save({name: normal(1, 4, 200, 8) for name in "qkv"})
    assert "--layout=bhsd" in attnctl.refusal("submit", valid_either_way)
    assert not attnctl.run("submit", valid_either_way, "--layout=bshd").stderr


def test_missing_doubled_and_misnamed_tensors(attnctl, qkv):
    assert "called v" in attnctl.refusal("submit", attnctl.save({"q": qkv["q"], "k": qkv["k"]}))
    assert "twice" in attnctl.refusal("submit", attnctl.save(qkv | {"query": qkv["q"]}))
    assert "called bais" in attnctl.refusal(
        "submit", attnctl.save(qkv), *save_npy(attnctl, {"bais": qkv["q"]})
    )

"""attnctl submit: what tests/conformance.py does not reach."""

import numpy as np
import pytest
from safetensors.numpy import load


def test_smoke_test_names_the_device_and_checks(attnctl):
    printed = attnctl.run("submit").stdout
    assert "forward on cpu" in printed and "ok: out" in printed and "ok: lse" in printed


def test_check_covers_every_output(attnctl, qkv, normal):
    name = attnctl.save(qkv | {"dout": normal(1, 9, 4, 16), "bias": normal(4, 1, 13), "sinks": normal(4)})
    flags = ["--causal", "--dropout=0.2", "--save-dropout-mask", "--save-stats", "--deterministic"]
    printed = attnctl.run("submit", name, "--check", *flags).stdout
    outputs = {"out", "lse", "stats", "keep", "dq", "dk", "dv", "dbias", "dsinks"}
    assert {line.split()[1] for line in printed.splitlines() if "ok:" in line} == outputs
    assert attnctl.submit(name, *flags).keys() == outputs


def test_a_block_mask_shows_what_the_dense_mask_does(attnctl, normal):
    qkv = {name: normal(1, 150, 2, 16) for name in "qkv"}
    triangle = np.tril(np.ones((1, 64, 64), bool))
    blocks = {"block_mask": np.array([[2, 0, 0], [1, 2, 0], [0, 1, 2]]), "partial_blocks": triangle}
    mask = np.tril(np.ones((150, 150), bool))
    mask[128:, :64] = False
    sparse = attnctl.submit(qkv | blocks, "--block-q=64", "--block-k=64", "--check")
    np.testing.assert_allclose(sparse["out"], attnctl.submit(qkv | {"mask": mask})["out"], atol=2e-3)
    assert "block_mask: the query axis is 3 but must be 2" in attnctl.refusal(
        "submit", attnctl.save(qkv | blocks)
    )


def test_check_fails_on_a_result_that_is_wrong(attnctl, qkv):
    """Scores past fp32's range are beyond any device, and not beyond float64."""
    huge = {name: np.full(x.shape, 1e30, np.float32) for name, x in qkv.items()}
    assert "against float64 failed" in attnctl.refusal("submit", attnctl.save(huge), "--check", "-o", "out")
    assert not (attnctl.directory / "out").exists()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_check_does_not_pass_over_a_nan(attnctl, qkv, name):
    qkv[name][0, 3, 1, 5] = np.nan
    assert "an input holds a NaN" in attnctl.refusal("submit", attnctl.save(qkv), "--check")


@pytest.mark.parametrize("stats", [[], ["--save-stats"]])
def test_parts_at_their_positions_merge_into_the_whole(attnctl, qkv, stats):
    common = ["--causal", "--fp32-out", "--dropout=0.1", "--seed=3", *stats]
    for name, keys in (("a", slice(0, 6)), ("b", slice(6, 13))):
        part = qkv | {"k": qkv["k"][:, keys], "v": qkv["v"][:, keys]}
        attnctl.submit(part, "--q-start=4", f"--k-start={keys.start}", *common, output=name)
    merged, whole = attnctl.submit("--merge", "a", "b", "--check"), attnctl.submit(qkv, *common)
    assert merged["out"].dtype == np.float32
    np.testing.assert_allclose(merged["out"], whole["out"], atol=2e-3)
    np.testing.assert_allclose(merged["lse"], whole["lse"], atol=1e-5)


def test_a_merge_takes_the_layout_that_its_parts_were_saved_in(attnctl, normal):
    """With as many heads as queries, the shapes fit either."""
    qkv = {"q": normal(1, 4, 4, 16), "k": normal(1, 4, 10, 16), "v": normal(1, 4, 10, 16)}
    for name, keys in (("a", slice(0, 5)), ("b", slice(5, 10))):
        part = qkv | {"k": qkv["k"][:, :, keys], "v": qkv["v"][:, :, keys]}
        attnctl.submit(part, "--layout=bhsd", output=name)
    whole = attnctl.submit(qkv, "--layout=bhsd")
    np.testing.assert_allclose(attnctl.submit("--merge", "a", "b")["out"], whole["out"], atol=3e-3)
    assert "another layout" in attnctl.refusal("submit", "--merge", "a", "b", "--layout=bshd")


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_results_can_go_down_a_pipe(attnctl, qkv, name):
    piped = attnctl.run("submit", attnctl.save(qkv), "--check", "-o", name, text=False)
    assert np.array_equal(load(piped.stdout)["out"], attnctl.submit(qkv)["out"])
    assert b"ok: out" in piped.stderr
    assert "safetensors" in attnctl.refusal("submit", "-o", "out.npy", status=2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"attn_mask": np.array([0] * 8 + [-10000])}, "entry 8 is negative"),
        ({"cu_seqlens": np.array([4, 9])}, "starts at 4"),
        ({"cu_seqlens": np.array([0, 5, 4])}, "not lengths"),
    ],
)
def test_integers_that_mean_something_else_are_refused(attnctl, normal, extra, message):
    name = attnctl.save({name: normal(9, 2, 16) for name in "qkv"} | extra)
    assert message in attnctl.refusal("submit", name, "--dry-run")


def test_merge_needs_results(attnctl, qkv):
    assert "lacks out" in attnctl.refusal("submit", "--merge", attnctl.save(qkv), "in.safetensors")


def test_seed_and_offset_choose_the_mask(attnctl, qkv):
    def mask(*flags):
        return attnctl.submit(qkv, "--dropout=0.5", "--save-dropout-mask", "--align=top-left", *flags)["keep"]

    assert mask()[0, 0, 0, :8].tolist() == [1, 1, 0, 1, 0, 0, 0, 0]
    assert len({mask(*flags).tobytes() for flags in ([], [], ["--seed=1"], ["--seed-offset=1"])}) == 3


def test_dry_run(attnctl, qkv, normal):
    assert attnctl.run("submit", attnctl.save(qkv), "--dry-run").stdout.startswith("would run on cpu")
    wide = attnctl.save({name: normal(1, 2, 1, 577) for name in "qkv"})
    assert "head dim is 577" in attnctl.refusal("submit", wide, "--dry-run")


def test_device_by_name(attnctl):
    attnctl.run("submit", "--device=cpu")
    assert "hip:7" in attnctl.refusal("submit", "--device=hip:7")


def test_no_daemon(attnctl):
    message = attnctl.refusal("submit", f"--socket={attnctl.directory}/none")
    assert f"{attnctl.directory}/none" in message and "start" in message


@pytest.mark.parametrize(
    "flag",
    ["--window=3", "--window=1,2,3", "--scale=nan", "--softcap=-1", "--seed=-1", "--layout=sbhd", "--merge"],
)
def test_bad_flag_is_named(attnctl, flag):
    assert flag.split("=")[0] in attnctl.refusal("submit", flag, status=2)


def test_every_command_has_help_with_examples(attnctl):
    overview = attnctl.run("--help").stdout
    commands = [line.split()[0] for line in overview.split("\n\n")[1].splitlines()]
    assert {"submit", "bench", "status"} <= set(commands)
    for command in commands:
        assert f"Examples:\n  attnctl {command}" in attnctl.run(command, "--help").stdout
    assert "no command 'sumbit'" in attnctl.refusal("sumbit", status=2)

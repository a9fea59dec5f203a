"""Direct mode's choice of a HIP DLL, and the length of its launches. Each case needs a process of its own."""

import json
import shutil

import pytest
from rig import BUILD, HIP

VERSION = """
    import ctypes, sys
    from attnd import _abi, _windows
    for path in sys.argv[2:]:
        ctypes.CDLL(path)
    _abi.make(_abi.direct().attnd_direct_open, _abi.DirectOptions(device=sys.argv[1].encode() or None))
    print(_windows.loaded_hip_library())
"""

LAUNCH = """
    import ctypes, json, math, sys
    from attnd import _abi, _array, _op
    from rig import HIP, Launches

    kind, queries, keys, heads, dim, causal = json.loads(sys.argv[1])
    launches = Launches.of(ctypes.CDLL(str(HIP / "amdhip64_6.dll")))
    direct = _abi.make(_abi.direct().attnd_direct_open, None)
    launches.are_dropped, launches.count = True, 0

    def dense(index, dtype, *shape):
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        view = _array.View(_abi.DTYPES[dtype], 2 if dtype == "float16" else 4, shape, tuple(strides), 0)
        return view.describe(data=(index + 1) << 42)

    lengths = {"q": queries, "k": keys, "v": keys, "out": queries}
    if kind == "backward":
        lengths |= {"dout": queries, "dq": queries, "dk": keys, "dv": keys}
    tensors = {name: dense(i, "float16", 1, n, heads, dim) for i, (name, n) in enumerate(lengths.items())}
    tensors["lse"] = dense(9, "float32", 1, heads, queries)
    op = _op.encode(kind, tensors, {"causal": causal})
    failure = _abi.Failure()
    launch = _abi.direct().attnd_direct_launch
    if launch(direct, ctypes.addressof(op), 0, 11 << 42, 1 << 40, ctypes.addressof(failure)):
        raise failure.exception()
    print(launches.count)
"""

# Compute units, and flops far below their peak at 800 MHz, which is 1.6e12 and, in bf16, 1.7e11.
SLOWEST_CHIPS = {"gfx1103": (4, 5e11), "gfx1036": (2, 6e10)}


@pytest.fixture
def sdk(tmp_path):
    """A HIP SDK 6, as HIP_PATH names one."""
    (tmp_path / "HIP SDK é/bin").mkdir(parents=True)
    shutil.copy(HIP / "amdhip64_6.dll", tmp_path / "HIP SDK é/bin")
    return tmp_path / "HIP SDK é"


@pytest.mark.parametrize("name", ["amdhip64.dll", "amdhip64_6.dll", "amdhip64_7.dll"])
def test_the_loaded_dll_comes_before_the_installed_one(python, sdk, name):
    assert python(VERSION, "", HIP / name, HIP_PATH=sdk).stdout.strip() == str(HIP / name)


def test_hip_path_is_searched(python, sdk):
    assert python(VERSION, "hip:0", HIP_PATH=f"{sdk}\\").stdout.strip() == str(sdk / "bin/amdhip64_6.dll")


def test_the_current_folder_and_path_are_not_searched(python):
    assert "cannot load amdhip64.dll" in python(VERSION, "hip:0", cwd=HIP, PATH=HIP, status=1).stderr


@pytest.mark.parametrize("device", ["", "cuda:0"])
def test_a_c_program_on_zluda_gets_hip(python, sdk, tmp_path, device):
    cuda = shutil.copy(BUILD / "tests/windows/zluda-plain.dll", tmp_path / "nvcuda.dll")
    assert "amdhip64_6.dll" in python(VERSION, device, cuda, HIP_PATH=sdk).stdout


@pytest.mark.parametrize("chip", SLOWEST_CHIPS)
@pytest.mark.parametrize(("kind", "products", "causal"), [("forward", 2, False), ("backward", 7, True)])
def test_a_video_model_is_cut_into_short_launches(python, chip, kind, products, causal):
    units, slowest_flops = SLOWEST_CHIPS[chip]
    length, heads, dim = 32768, 24, 128
    op = json.dumps([kind, length, length, heads, dim, causal])
    count = int(python(LAUNCH, op, STANDIN_ARCH=chip, STANDIN_PROCESSORS=units).stdout)
    flops = 2 * products * length**2 * heads * dim / (1 + causal)
    # The longest blocks of a causal op take twice the mean.
    assert (1 + causal) * flops / count / slowest_flops < 0.7


def test_a_tile_that_would_near_the_reset_is_refused(python):
    op = json.dumps(["forward", 2**16, 2**23, 8, 128, False])
    assert "and the limit is 250;" in python(LAUNCH, op, status=1).stderr

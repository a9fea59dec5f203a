"""The vLLM backend, called as vLLM calls it, on the CPU and on a GPU."""

import dataclasses
import importlib
import pickle
import re
import sys
import types
from unittest import mock

import attnd
import pytest
import torch
import vllm_stand_in
from attnd import _direct, _vllm
from attnd._vllm import batch, interface
from attnd._vllm import layer as layer_module
from support import ROOT, assert_near, definition
from test_direct import launched  # noqa: F401
from vllm_stand_in import AttentionType, CommonAttentionMetadata

HEADS, KV_HEADS, MODEL_LENGTH = 4, 2, 480
# For each request: the tokens that it has, and those that the step adds.
MIXED = [(40, 1), (0, 1), (300, 1), (17, 5), (0, 33), (90, 70), (0, 150)]
DECODES = [(40, 1), (15, 1), (300, 1)]
# The order in memory of a cache's pages, layers, heads and rows.
LAYOUTS = {"LBNH": (1, 0, 3, 2), "LBHN": (1, 0, 2, 3), "BLNH": (0, 1, 3, 2), "LHBN": (1, 2, 0, 3)}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    for name in vllm_stand_in.NAMES:
        monkeypatch.setitem(sys.modules, name, vllm_stand_in)
    return importlib.import_module("attnd._vllm.backend").AttndBackend


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@dataclasses.dataclass
class Spec:
    head_size: int
    head_size_v: int
    kv_quant_mode: types.SimpleNamespace
    state_content_bytes: int | None = None


@dataclasses.dataclass
class Engine:
    """One layer, its cache and the tables that vLLM keeps from step to step. Page 0 belongs to no request."""

    backend: type
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: str = "auto"
    dim: int = 64
    dim_v: int = 64
    page_size: int = 16
    layout: str = "LBNH"
    window: int | None = None
    softcap: float | None = None
    has_alibi: bool = False
    has_sinks: bool = False
    scale_shape: tuple = ()
    kind: AttentionType = AttentionType.DECODER
    drafts: int = 0

    def __post_init__(self):
        self.alibi = [0.5, 0.25, 0.03, 0.001] if self.has_alibi else None
        self.sinks = torch.nn.Parameter(self.randn(HEADS)) if self.has_sinks else None
        shape = HEADS, self.dim, 0.2, KV_HEADS
        options = self.alibi, self.window, self.cache_dtype, self.softcap, self.kind, None
        self.impl = self.backend.get_impl_cls()(*shape, *options, sinks=self.sinks)
        config = types.SimpleNamespace(drafts=self.drafts)
        self.builder = self.backend.get_builder_cls()(None, ["layer"], config, self.device)
        k_scale, v_scale = ((torch.rand(self.scale_shape) / 50 + 0.02).to(self.device) for _ in range(2))
        self.layer = types.SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale)

        width = -(-MODEL_LENGTH // self.page_size)
        self.pages = (1 + torch.randperm(8 * width)).view(8, width)
        self.cache = self._new_cache(1 + 8 * width)
        sizes = {"offsets": 9, "lengths": 8, "table": (8, width)}
        self.tables = {
            name: torch.zeros(size, dtype=torch.int32, device=self.device) for name, size in sizes.items()
        }
        self.slots = torch.zeros(MODEL_LENGTH, dtype=torch.int64, device=self.device)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def _new_cache(self, pages):
        """The second of two layers. Its bytes are NaN in every type but int8."""
        mode = types.SimpleNamespace(is_per_token_head=self.cache_dtype.endswith("per_token_head"))
        spec = self.backend.customize_spec(Spec(self.dim, self.dim_v, mode))
        stored = {"auto": self.dtype, "float16": torch.float16, "int8_per_token_head": torch.int8}
        dtype, order = stored.get(self.cache_dtype, torch.uint8), LAYOUTS[self.layout]
        row = spec.state_content_bytes or (self.dim + self.dim_v) * dtype.itemsize
        shape = [(pages, 2, KV_HEADS, self.page_size)[axis] for axis in order]
        memory = torch.full((*shape, row), 255, dtype=torch.uint8, device=self.device).view(dtype)
        if self.page_size % 16:  # A tile at the window's edge may then reach page 0, which vLLM zeroes.
            memory.select(order.index(0), 0).zero_()
        return memory.permute(*(order.index(axis) for axis in range(4)), 4)[:, 1]

    def slots_of(self, request, first, end):
        places = torch.arange(first, end)
        return self.pages[request, places // self.page_size] * self.page_size + places % self.page_size

    def metadata(self, requests, padding=0, causal=True):
        """Padding requests have no tokens, and padding tokens have the slot -1."""
        count, tokens = len(requests) + padding, sum(new for _, new in requests)
        offsets = torch.tensor([0] + [new for _, new in requests] + [0] * padding).cumsum(0).int()
        lengths = torch.tensor([old + new for old, new in requests] + [0] * padding).int()
        table, slots = torch.zeros_like(self.pages), torch.full([MODEL_LENGTH], -1)
        for index, (old, new) in enumerate(requests):
            kept = slice(max(old - self.window + 1, 0) // self.page_size if self.window else 0, None)
            table[index, kept] = self.pages[index, kept]
            slots[offsets[index] : offsets[index + 1]] = self.slots_of(index, old, old + new)
        self.slots.copy_(slots)
        return CommonAttentionMetadata(
            *(self.tables["offsets"][: count + 1].copy_(offsets), offsets),
            *(self.tables["lengths"][:count].copy_(lengths), lengths),
            *(self.tables["table"].copy_(table)[:count], self.slots[: tokens + padding]),
            *(count, tokens + padding, int(offsets.diff().max()), int(lengths.max()), causal),
        )

    def new_tokens(self, count):
        """q, k and v, as views of one projection."""
        widths = [HEADS * self.dim, KV_HEADS * self.dim, KV_HEADS * self.dim_v]
        parts = self.randn(count, sum(widths)).split(widths, 1)
        return [
            x.unflatten(1, (-1, dim)) for x, dim in zip(parts, (self.dim, self.dim, self.dim_v), strict=True)
        ]

    def write_history(self, requests):
        history = [self.new_tokens(old)[1:] for old, _ in requests]
        for index, (k, v) in enumerate(history):
            slots = self.slots_of(index, 0, len(k)).to(self.device)
            self.impl.do_kv_cache_update(self.layer, k, v, self.cache, slots)
        return history

    def call(self, q, k, v, common):
        out = q.new_full((len(q), HEADS, self.dim_v), 7)
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, common.slot_mapping)
        return self.impl.forward(self.layer, q, k, v, self.cache, self.builder.build(0, common), output=out)

    def as_stored(self, x, scale):
        if self.cache_dtype in ("auto", "float16"):
            return x.to(self.cache.dtype).cpu().double()
        x, is_int = x.cpu().float(), self.cache_dtype.startswith("int8")
        scale = scale.cpu()[..., None]
        if self.cache_dtype.endswith("per_token_head"):
            scale = x.abs().amax(-1, keepdim=True) / torch.tensor(127.0 if is_int else 448.0)
        codes = (x / scale).round() if is_int else (x / scale).to(vllm_stand_in.current_platform.fp8_dtype())
        return codes.double() * scale

    def check(self, out, tokens, requests, history, causal=True):
        options = {"scale": 0.2, "causal": causal, "softcap": self.softcap}
        if self.window:
            options |= {"window_left": self.window - 1, "window_right": self.window - 1}
        if self.has_alibi:
            options["alibi"] = torch.tensor(self.alibi)
        if self.has_sinks:
            options["sinks"] = self.sinks.detach().cpu()
        out, first, scales = out.cpu(), 0, (self.layer._k_scale, self.layer._v_scale)
        for (_, new), earlier in zip(requests, history, strict=True):
            q, *own = (x[first : first + new] for x in tokens)
            k, v = (self.as_stored(torch.cat(xs), s) for *xs, s in zip(earlier, own, scales, strict=True))
            exact, rough = (
                definition(*(x.cpu()[None].to(dtype) for x in (q, k, v)), **options)[0][0]
                for dtype in (torch.float64, self.dtype)
            )
            assert_near(out[first : first + new], exact, rough)
            first += new
        assert (out[first:] == 7).all()

    def step(self, requests, padding=0, causal=True):
        history, common = self.write_history(requests), self.metadata(requests, padding, causal)
        tokens = self.new_tokens(common.num_actual_tokens + padding)
        self.check(self.call(*tokens, common), tokens, requests, history, causal)


SETTINGS = [
    {},
    {"dtype": torch.float32, "layout": "LBHN"},
    {"dtype": torch.float16, "cache_dtype": "float16", "layout": "BLNH", "page_size": 48},
    {"dim": 20, "dim_v": 20, "page_size": 5, "layout": "LHBN", "window": 12},
    {"dim": 96, "dim_v": 64, "page_size": 1},
    {"window": 37, "has_sinks": True},
    {"softcap": 1.5, "has_alibi": True},
    {"cache_dtype": "fp8"},
    {"cache_dtype": "fp8_e4m3", "scale_shape": (KV_HEADS,), "window": 37, "layout": "LBHN"},
    {"cache_dtype": "int8_per_token_head", "has_sinks": True},
    {"cache_dtype": "fp8_per_token_head", "layout": "BLNH"},
]


def name_of(settings):
    return ",".join(f"{name}={value}" for name, value in settings.items()) or "plain"


@pytest.mark.parametrize("settings", SETTINGS, ids=name_of)
def test_a_mixed_batch_gives_the_definition(backend, device, settings):
    Engine(backend, device, **settings).step(MIXED)


@pytest.mark.parametrize("requests", [DECODES, MIXED[::-1]], ids=["decodes", "unsorted"])
def test_padding_writes_nothing(backend, device, requests):
    engine = Engine(backend, device)
    engine.step(requests, padding=1)
    written = ~engine.cache.isnan().all(-1)
    assert written.sum() == KV_HEADS * sum(old + new for old, new in requests)


def test_the_fp8_type_is_the_platforms(backend, device, monkeypatch):
    monkeypatch.setattr(vllm_stand_in.current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
    Engine(backend, device, cache_dtype="fp8").step(DECODES)


def test_an_fp8_cache_has_vllms_own_layout(backend, device):
    engine = Engine(backend, device, cache_dtype="fp8")
    ((k, v),) = engine.write_history([(16, 0)])
    codes = torch.cat((k.float() / engine.layer._k_scale, v.float() / engine.layer._v_scale), -1)
    expected = codes.to(torch.float8_e4m3fn).view(torch.uint8).transpose(0, 1)
    assert torch.equal(engine.cache[engine.pages[0, 0]], expected)


@needs_gpu
def test_an_append_to_a_cache_of_very_many_pages(backend, monkeypatch):
    monkeypatch.setattr(layer_module, "MOST_TABLE_ENTRIES", 1)
    test_padding_writes_nothing(backend, "cuda", DECODES)


def test_a_drafter_sees_both_ways(backend, device):
    Engine(backend, device, window=20, drafts=3).step([(50, 4), (7, 4)], causal=False)


@pytest.mark.parametrize("kind", [AttentionType.ENCODER, AttentionType.ENCODER_ONLY])
def test_an_encoder_has_no_cache(backend, device, kind):
    engine, requests = (
        Engine(backend, device, kind=kind, window=30, has_alibi=True),
        [(0, 1), (0, 9), (0, 80)],
    )
    engine.cache = torch.tensor([])
    engine.step(requests, causal=False)


def test_a_layer_reads_a_cache_that_it_does_not_write(backend, device):
    """As one that shares another's does, and as cross-attention does after its first step."""
    engine, requests = Engine(backend, device, kind=AttentionType.ENCODER_DECODER), [(39, 1), (2, 7)]
    history = engine.write_history([(old + new, 0) for old, new in requests])
    q, k, v = engine.new_tokens(8)
    metadata = engine.builder.build(0, engine.metadata(requests, causal=False))
    out = engine.impl.forward(engine.layer, q, None, None, engine.cache, metadata, output=torch.empty_like(q))
    engine.check(out, (q, k[:0], v[:0]), requests, history, causal=False)


def bounds_of(engine, common):
    return [(len(part.lengths), *part[3:]) for part in engine.builder.build(0, common).parts]


def test_decodes_and_short_chunks_are_ops_of_their_own(backend):
    engine = Engine(backend)
    assert bounds_of(engine, engine.metadata(MIXED)) == [(3, 3, 1, 512), (2, 41, 33, 256), (2, 261, 150, 256)]
    assert bounds_of(engine, engine.metadata(DECODES, padding=2)) == [(5, 5, 1, 512)]
    assert bounds_of(engine, engine.metadata(MIXED[::-1])) == [(7, 261, 150, 512)]


def test_a_block_table_too_large_for_one_op_is_cut(backend, device, monkeypatch):
    engine = Engine(backend, device)
    monkeypatch.setattr(batch, "MOST_TABLE_ENTRIES", 2 * engine.pages.shape[1])
    assert [count for count, *_ in bounds_of(engine, engine.metadata(DECODES, padding=2))] == [2, 2, 1]
    engine.step(DECODES, padding=2)


def test_keys_that_a_wrapper_adds_are_within_every_bound(backend):
    engine = Engine(backend)
    common = engine.metadata(MIXED)
    common.max_seq_len += 256
    assert [keys for *_, keys in bounds_of(engine, common)] == [768] * 3


def test_drafts_may_be_shared_out_on_the_device(backend, device):
    engine, requests = Engine(backend, device, drafts=3), [(30, 4), (20, 1), (10, 1), (5, 70)]
    history, common, tokens = engine.write_history(requests), engine.metadata(requests), engine.new_tokens(76)
    common.query_start_loc_cpu = torch.tensor([0, 2, 4, 6, 76], dtype=torch.int32)
    engine.check(engine.call(*tokens, common), tokens, requests, history)


def test_sinks_follow_weights_that_are_loaded_again(backend, device):
    engine = Engine(backend, device, has_sinks=True)
    with torch.inference_mode():
        engine.step(DECODES)
    engine.sinks.data += 3
    engine.impl.process_weights_after_loading(engine.dtype)
    engine.step(DECODES)


@needs_gpu
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[5], SETTINGS[7], {"drafts": 3}], ids=name_of)
def test_a_graph_serves_any_decodes_up_to_its_size(backend, settings):
    engine = Engine(backend, "cuda", **settings)
    width, graph = 1 + engine.drafts, torch.cuda.CUDAGraph()
    common, tokens = engine.metadata([(0, width)] * 4), engine.new_tokens(4 * width)
    common.max_seq_len = MODEL_LENGTH
    engine.slots.fill_(-1)
    engine.call(*tokens, common)
    with torch.cuda.graph(graph):
        out = engine.call(*tokens, common)
    for requests in ([(400, width), (3, 1)], [(old, width) for old in (0, 16, 255, 476)], [(77, 1)]):
        history = engine.write_history(requests)
        engine.metadata(requests, padding=4 - len(requests))
        for x, new in zip(tokens, engine.new_tokens(4 * width), strict=True):
            x.copy_(new)
        graph.replay()
        engine.check(out, tokens, requests, history)


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[7], SETTINGS[9]], ids=name_of)
def test_layers_share_plans_and_pages_are_not_copied(backend, launched, settings):  # noqa: F811
    for _ in range(2):
        plans, engine = len(_direct.thread.plans), Engine(backend, **settings)
        launched.clear()
        engine.step(MIXED)
        assert {op["k"].data for op in launched} == {engine.cache.data_ptr()}
    assert len(_direct.thread.plans) == plans > 0


def test_a_run_without_metadata_gives_zeros(backend):
    engine = Engine(backend)
    q, k, v = engine.new_tokens(3)
    assert not engine.impl.forward(engine.layer, q, k, v, torch.tensor([]), None, torch.ones_like(q)).any()


def test_what_is_not_implemented_is_refused_by_name(backend):
    engine = Engine(backend)
    q, k, v = engine.new_tokens(3)
    with pytest.raises(attnd.Error, match="KV cache type fp8_e5m2"):
        Engine(backend, cache_dtype="fp8_e5m2")
    with pytest.raises(attnd.Error, match="option chunk_lookback"):
        backend.get_impl_cls()(HEADS, 64, 0.2, chunk_lookback=1)
    with pytest.raises(attnd.Error, match="only some requests are causal"):
        engine.builder.build(0, engine.metadata(DECODES, causal=torch.ones(3, dtype=torch.bool)))
    with pytest.raises(attnd.Error, match="quantized output"):
        engine.impl.forward(engine.layer, q, k, v, engine.cache, None, q, output_scale=torch.ones(()))
    engine.cache = engine.cache[..., :64]
    with pytest.raises(attnd.Error, match=r"kv_cache: .* must be \[pages, KV heads, page size, 128\]"):
        engine.step(DECODES)
    assert "float16 KV cache" in backend.supports_combination(64, torch.bfloat16, "float16")
    assert backend.supports_combination(64, torch.bfloat16, "fp8") is None
    assert backend.supports_head_size(576)
    assert not backend.supports_head_size(577)


def test_a_release_whose_interface_differs_is_refused(monkeypatch):
    monkeypatch.setattr(vllm_stand_in, "__version__", "0.99.0")
    monkeypatch.delattr(vllm_stand_in.AttentionBackend, "supports_sink")
    monkeypatch.setattr(vllm_stand_in.AttentionMetadataBuilder, "build", lambda self, metadata: None)
    monkeypatch.setattr(vllm_stand_in.AttentionBackend, "__abstractmethods__", {"get_name", "get_shape"})
    message = (
        "vLLM 0.99.0, whose interface differs: it has no AttentionBackend.supports_sink; "
        "AttentionMetadataBuilder.build takes (self, metadata); "
        "a backend must define AttentionBackend.get_shape. Install vLLM "
    )
    with pytest.raises(attnd.Error, match=re.escape(message)):
        interface.load()
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backend", None)
    with pytest.raises(attnd.Error, match=r"interface differs: .*vllm\.v1\.attention\.backend"):
        interface.load()


def test_an_untested_release_with_the_same_interface_is_warned_of(monkeypatch, caplog):
    interface.load()
    assert not caplog.messages
    monkeypatch.setattr(vllm_stand_in, "__version__", "0.99.0")
    interface.load()
    assert "vLLM 0.99.0 has not been tested" in caplog.text


def test_a_release_that_takes_no_new_backend_still_starts(monkeypatch, caplog):
    monkeypatch.setattr(vllm_stand_in, "AttentionBackendEnum", AttentionType)
    _vllm.register()
    assert "has no --attention-backend ATTND" in caplog.text


def test_a_worker_that_has_loaded_no_plugin_unpickles_the_choice():
    members = vllm_stand_in.AttentionBackendEnum._member_map_
    with mock.patch.dict(members):
        _vllm.register()
        _vllm.register()
        pickled = pickle.dumps(members["ATTND"])
    with mock.patch.dict(members):
        assert pickle.loads(pickled).value == "attnd._vllm.backend.AttndBackend"


def test_the_entry_point_imports_neither_pytorch_nor_the_backend(python):
    entry = re.search(r'"vllm.general_plugins"\]\nattnd = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]
    source = """
        import pkgutil, sys
        from unittest import mock
        registry = sys.modules["vllm.v1.attention.backends.registry"] = mock.MagicMock()
        registry.AttentionBackendEnum.__members__ = {}
        pkgutil.resolve_name(sys.argv[1])()
        assert registry.AttentionBackendEnum.register.call_args.args[0] == "ATTND"
        assert not {"torch", "numpy", "attnd._vllm.backend"} & set(sys.modules)
    """
    python(source, entry)

"""Under attnd.torch.routed(), a program can do all that it could with PyTorch's own attention."""

import functools
import itertools
import threading

import attnd
import pytest
import torch
import torch.nn.functional as F
from attnd.torch import routed
from support import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore:attnd leaves attention to PyTorch")
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def plainly(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return theirs(*arguments, **options)


def served(kind="forward"):
    return attnd.calls_served()[kind]


def same_when_routed(program, calls):
    """`calls` is how many forward ops attnd must have run."""
    wanted, before = program(), served()
    with routed():
        got = program()
    assert served() == before + calls
    assert_close(got, wanted)


def test_routing_catches_every_way_to_call(device):
    q = torch.randn(2, 2, 9, 16)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True).eval()
    x = torch.randn(2, 9, 32)
    calls = [
        lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True),
        lambda: torch.nn.functional.scaled_dot_product_attention(query=q, key=q, value=q, scale=0.1),
        lambda: theirs(q, q, q, None, 0.0, True),
        lambda: torch.ops.aten.scaled_dot_product_attention(q, q, q, scale=0.5),
        lambda: layer(x),
    ]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for call in calls:
            with mode():
                before, expected = served(), call()
                with routed():
                    got = call()
                call()
            assert served() == before + 1
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert torch.nn.functional.scaled_dot_product_attention is theirs


def test_routing_nests_and_covers_threads_gradients_and_compilation():
    q = torch.randn(1, 2, 9, 16, requires_grad=True)
    before = served(), served("backward")
    with routed():
        with routed():
            theirs(q, q, q).sum().backward()
        thread = threading.Thread(target=theirs, args=(q, q, q))
        thread.start()
        thread.join()
        torch.compile(
            lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x),
            fullgraph=True,
            backend="eager",
        )(q)
    assert (served(), served("backward")) == (before[0] + 3, before[1] + 1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_routing_serves_torchscript():
    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    q, before = torch.randn(1, 2, 9, 16), served()
    with routed():
        got = torch.jit.script(function)(q)
    assert served() == before + 1
    torch.testing.assert_close(got, function(q))


def test_routing_understands_causal_biases():
    from torch.nn.attention.bias import causal_lower_right

    q, k = randn((1, 2, 3, 16), (1, 2, 9, 16), dtype=torch.float32)
    before = served()
    with routed():
        got = torch.nn.functional.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 9))
    assert served() == before + 1
    torch.testing.assert_close(got, theirs(q, k, k, torch.ones(3, 9).tril(6).bool()))


def test_routing_says_what_it_leaves_to_pytorch():
    q = torch.randn(1, 2, 9, 16, dtype=torch.float64, requires_grad=True)
    with routed(), pytest.warns(UserWarning, match="float64"):
        got = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert got.requires_grad
    assert torch.equal(got, theirs(q, q, q, is_causal=True))
    assert attnd.torch.calls_declined()["torch.float64"] == 1


def test_routing_lets_a_program_have_second_derivatives():
    q = torch.randn(1, 2, 5, 8, requires_grad=True)

    def penalty():
        (gradient,) = torch.autograd.grad(plainly(q, q, q).square().sum(), q, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), q)

    wanted, before = penalty(), served()
    with routed():
        torch.testing.assert_close(penalty(), wanted)
        plainly(*[q.detach()] * 3)
    assert served() == before + 1


def test_a_function_mode_and_a_subclass_see_pytorchs_function():
    def made_causal(function, arguments, named):
        is_attention = function is F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        return function(*arguments, **(named or {}), **({"is_causal": True} if is_attention else {}))

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), named=None):
            return made_causal(function, arguments, named)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, _types, arguments=(), named=None):
            with torch._C.DisableTorchFunctionSubclass():
                return made_causal(function, arguments, named)

    q = torch.randn(1, 2, 9, 16)
    wanted, before = theirs(q, q, q, is_causal=True), served()
    with routed():
        with Mode():
            assert_close(F.scaled_dot_product_attention(q, q, q), wanted)
        assert served() == before + 1
        assert_close(F.scaled_dot_product_attention(q, q, q.as_subclass(Subclass)), wanted)


@pytest.mark.parametrize("wrapped", range(4))
def test_any_argument_may_be_a_subclass_with_ops_of_its_own(wrapped):
    class Doubled(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, _types, arguments=(), named=None):
            return function(
                *(2 * x.half_of_it if type(x) is cls else x for x in arguments),
                **{name: 2 * x.half_of_it if type(x) is cls else x for name, x in (named or {}).items()},
            )

    inputs = randn(*[(1, 2, 8, 8)] * 4, dtype=torch.float32)
    doubled = torch.Tensor._make_wrapper_subclass(Doubled, (1, 2, 8, 8))
    doubled.half_of_it, inputs[wrapped] = inputs[wrapped], doubled
    same_when_routed(lambda: F.scaled_dot_product_attention(*inputs), calls=0)


def test_a_patch_is_kept_on_entry_and_exit(monkeypatch):
    q, patch = torch.randn(1, 2, 9, 16), functools.partial(theirs, scale=0.01)
    with routed():
        monkeypatch.setattr(F, "scaled_dot_product_attention", patch)
    same_when_routed(lambda: F.scaled_dot_product_attention(q, q, q), calls=1)
    assert F.scaled_dot_product_attention is patch


def test_a_dispatch_mode_sees_pytorchs_ops():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), named=None):
            ops.append(function)
            return function(*arguments, **(named or {}))

    def program():
        with Log():
            return F.scaled_dot_product_attention(q, q, q)

    ops, q = [], torch.randn(1, 2, 9, 16, requires_grad=True)
    same_when_routed(program, calls=0)
    assert ops[: len(ops) // 2] == ops[len(ops) // 2 :] != []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_flops_are_counted(mode):
    q, k, v = randn((2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 8))
    with routed(), mode(), FlopCounterMode(display=False) as counter:
        out = F.scaled_dot_product_attention(q.requires_grad_(mode is torch.enable_grad), k, v)
        assert counter.get_total_flops() == 2 * 360 * (16 + 8)
        if out.requires_grad:
            out.sum().backward()
            assert counter.get_total_flops() == 2 * 360 * (4 * 16 + 3 * 8)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_need_attnd(strict):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    def ops():
        program = torch.export.export(Attention(), (torch.randn(1, 2, 9, 16),), strict=strict)
        return [[str(node.target) for node in x.graph.nodes] for x in (program, program.run_decompositions())]

    wanted = ops()
    with routed():
        assert ops() == wanted


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_is_served_and_cached_apart(mode):
    def backend(graph, inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def program():
        torch.compiler.reset()
        with mode():
            return torch.compile(
                lambda x: F.scaled_dot_product_attention(x, x, x * 2), fullgraph=True, backend=backend
            )(q)

    tags, q = [], torch.randn(1, 2, 9, 16)
    same_when_routed(program, calls=1)
    assert tags[1] != tags[0] == torch.compiler.config.cache_key_tag


@pytest.mark.parametrize("backend", [None, SDPBackend.MATH])
def test_the_result_has_pytorchs_order_in_memory(device, backend):
    for rank, width, has_bias in itertools.product((3, 4, 5), (16, 8), (False, True)):
        for order in itertools.islice(itertools.permutations(range(rank)), 0, None, rank - 2):
            shape = (2, 3, 4, 5, 16)[-rank:]
            q = torch.randn([shape[axis] for axis in order]).movedim(tuple(range(rank)), order)
            inputs = q, q, q[..., :width], torch.randn(5, 5) if has_bias else None
            with sdpa_kernel(backend) if backend else torch.no_grad():
                wanted = theirs(*inputs)
                with routed():
                    assert theirs(*inputs).stride() == wanted.stride(), (q.stride(), width, has_bias)


def penalty_gradients(attend, *inputs):
    torch.manual_seed(1)
    first = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
    return first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def test_second_derivatives_where_pytorch_would_choose_math():
    q, bias = (0.3 * torch.randn(2, 2, 5, 8)).requires_grad_(), torch.randn(5, 5, requires_grad=True)
    same_when_routed(
        lambda: penalty_gradients(lambda x: theirs(x, x, x[..., :4], is_causal=True), q), calls=1
    )
    same_when_routed(lambda: penalty_gradients(lambda x, y: theirs(x, x, x, y).mul_(2), q, bias), calls=1)
    same_when_routed(lambda: penalty_gradients(lambda y: plainly(*[q.detach()] * 3, y), bias), calls=0)


def test_a_graph_of_the_gradient_has_the_same_dropout():
    q = torch.randn(3, 5, 8, requires_grad=True)
    with routed():
        loss = theirs(q, q, q, dropout_p=0.4).square().sum()
    assert_close(*(torch.autograd.grad(loss, q, retain_graph=True, create_graph=x) for x in (True, False)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func():
    def loss(x):
        return theirs(x, x, x, is_causal=True).square().sum()

    q = torch.randn(2, 1, 2, 5, 8)
    same_when_routed(lambda: torch.func.grad(loss)(q[0]), calls=1)
    same_when_routed(lambda: torch.vmap(torch.func.grad(loss))(q), calls=2)
    leaf = q[0].clone().requires_grad_()
    same_when_routed(lambda: torch.autograd.grad(torch.func.grad_and_value(loss)(leaf)[1], leaf), calls=0)
    same_when_routed(lambda: torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(q), calls=0)


@pytest.mark.large
def test_context_parallel_sees_every_shard(python, tmp_path):
    source = """
        import sys
        import torch, torch.distributed as dist, torch.nn.functional as F
        from torch.distributed.tensor.experimental import context_parallel

        def work(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            torch.manual_seed(0)
            inputs = [torch.randn(1, 2, 16, 8) for _ in range(3)]
            wanted = F.scaled_dot_product_attention(*inputs)
            mesh = dist.init_device_mesh("cpu", (2,))
            shards = context_parallel(mesh, buffers=[*inputs, wanted], buffer_seq_dims=[2] * 4)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), shards:
                torch.testing.assert_close(F.scaled_dot_product_attention(*inputs), wanted)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    assert "served 2 calls" in python(source, tmp_path / "store", before=["-m", "attnd", "run"]).stderr


@pytest.mark.parametrize(("head_dim", "calls"), [(576, 1), (577, 0)])
def test_the_widest_head(head_dim, calls):
    q = torch.randn(1, 2, 5, head_dim)
    same_when_routed(lambda: theirs(q, q, q), calls)

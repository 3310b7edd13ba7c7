"""`torch.compile(backend="relayx")` against eager PyTorch. Any warning that a test does not expect fails it."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils import _pytree as pytree

import relayx
from relayx.driver import compilation
from relayx.dynamo import cache, digests
from tests.support.eager import random, register_backend, tensors
from tests.support.transformer_models import tiny_decoder, tiny_gpt2

pytestmark = pytest.mark.filterwarnings("error:relayx")


class Spy:
    """A record of each `Model` built, with its regions' back ends, and of each call's arguments and results."""

    def __init__(self, monkeypatch):
        self.models, self.backends, self.calls = [], [], []
        compile, call = compilation.compile, relayx.Model.__call__

        def compiling(*args, **options):
            model = compile(*args, **options)
            self.models.append(weakref.ref(model._contents))
            self.backends.append([region.backend for region in relayx.regions(model.module)])
            return model

        def calling(model, *inputs):
            self.calls.append((inputs, call(model, *inputs)))
            return self.calls[-1][1]

        monkeypatch.setattr(compilation, "compile", compiling)
        monkeypatch.setattr(relayx.Model, "__call__", calling)

    @property
    def counts(self):
        return len(self.models), len(self.calls)


@pytest.fixture(autouse=True)
def spy(monkeypatch):
    register_backend()
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield Spy(monkeypatch)


def compiled(model, **options):
    return torch.compile(model, backend="relayx", **options)


def agree(fast, eager, *args):
    """Asserts that results and arguments end up equal, and share memory in the same way."""
    theirs = copy.deepcopy(args)
    actual, expected = (fast(*args), args), (eager(*theirs), theirs)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
    for tree in actual, expected:
        for number, tensor in enumerate(tensors(tree)):
            tensor.detach()[(0,) * tensor.ndim] += number + 1
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def one_warning(recwarn):
    [message] = [str(item.message) for item in recwarn if str(item.message).startswith("relayx")]
    return message


def test_a_cnn_is_one_region_that_works_on_the_callers_memory(spy):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)).eval()
    net[1].running_mean.normal_()
    x = random(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    y = compiled(net)(x)
    torch.testing.assert_close(y, net(x), check_stride=True)
    [([given], result)] = spy.calls
    assert given.is_contiguous() and (given.data_ptr(), result.ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert spy.backends == [["cpu"]]


def test_graph_breaks_and_options(spy):
    def model(x):
        y = x + 1
        return y * 2 if y.sum() > 0 else y - 2

    fast = compiled(model, options={"backends": [relayx.Backend("npu", ops=["multiply"]), "cpu"]})
    for x in (torch.ones(3), torch.full([3], -5.0), torch.zeros(3)):
        agree(fast, model, x)
    assert spy.counts == (3, 6)
    assert spy.backends[1:] == [["npu"], ["cpu"]]
    for options, message in ({"speed": 1}, "no option 'speed'"), ({"backends": ["absent"]}, "absent"):
        with pytest.raises(Exception, match=message):
            compiled(model, options=options)(x)


def test_shapes_and_numbers_are_specialised_within_a_bound(spy, monkeypatch, recwarn):
    monkeypatch.setattr(cache, "_MAX_SHAPES", 3)
    monkeypatch.setattr(cache, "_FIRST_WAIT_CALLS", 3)

    def model(x, count, scale):
        return x[:count] * scale, x.shape[0] + count

    fast = compiled(model, dynamic=True)
    for size, count, scale in [(5, 2, 0.5), (5, 3, 0.5), (5, 3, 1.5), (5, 2, 0.5)]:
        agree(fast, model, random(size), count, scale)
    assert spy.counts == (3, 4) and spy.models[0]().manifest.inputs[0].shape == (5,)
    for expected in (3, 4), (3, 4), (4, 5), (4, 6):
        agree(fast, model, random(6), 2, 0.5)
        assert spy.counts == expected
    gc.collect()
    assert [model() is not None for model in spy.models] == [True, False, True, True]
    assert "keep changing" in one_warning(recwarn)


def test_each_change_of_weights_is_seen_but_few_are_compiled(spy, recwarn):
    net, x = nn.Linear(4, 3), random(2, 4)
    fast = compiled(net)
    changes = [
        lambda: None,
        lambda: net.weight.data[1, 2].add_(1),
        lambda: net.load_state_dict(nn.Linear(4, 3).state_dict()),
        lambda: setattr(net, "bias", nn.Parameter(random(3))),
        *[lambda: net.weight.mul_(1.1)] * 5,
    ]
    for change in changes:
        change()
        for _ in range(2):
            torch.testing.assert_close(fast(x), net(x))
    assert spy.counts == (4, 8) and "keep changing" in one_warning(recwarn)
    for _ in range(cache._FIRST_WAIT_CALLS):
        torch.testing.assert_close(fast(x), net(x))
    gc.collect()
    assert [model() is not None for model in spy.models] == [False] * 4 + [True]


@pytest.mark.parametrize("kind", ["plain", "buffer", "inference", "borrowed", "lent", "shared", "gaps"])
def test_a_digest_follows_every_write(kind):
    with torch.inference_mode(kind == "inference"):
        weight = torch.from_numpy(random(4, 6).numpy()) if kind == "borrowed" else random(4, 6)
        weight = weight.share_memory_() if kind == "shared" else weight[1:, ::2] if kind == "gaps" else weight
        weight = weight if kind == "buffer" else nn.Parameter(weight, requires_grad=False)
        arrays = [weight.numpy()] if kind in ("borrowed", "lent") else []
        writes = [
            lambda: weight.data[-1, -1].add_(1),
            lambda: weight.copy_(weight.flip(0)),
            lambda: torch.neg(weight.clone(), out=weight.detach()),
            lambda: setattr(weight, "data", weight.data.t()),
            lambda: arrays.append(weight.numpy()) or arrays[0][0].fill(3),
            lambda: arrays[0][0].fill(4),
        ]
        address, seen = weight.data_ptr(), set()
        for write in writes:
            seen.add(before := digests.digests([weight]))
            assert weight.data_ptr() == address and digests.digests([weight]) == before
            write()
            assert digests.digests([weight]) not in seen


def test_a_buffer_can_still_grow():
    digests.digests([buffer := torch.zeros(2)])
    assert buffer.resize_(100).fill_(1).sum() == 100


def test_unchanged_weights_are_not_read_again(spy, monkeypatch):
    net, ids = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)), torch.tensor([1, 4])
    table = net[0].weight.detach().numpy()
    fast = compiled(net)
    fast(ids)
    monkeypatch.setattr(digests, "xxhash", None)
    table[4] += 1
    torch.testing.assert_close(fast(ids), net(ids))
    assert spy.counts == (1, 2)
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))


def test_instances_share_a_graph_but_not_their_weights(spy):
    nets = [nn.Linear(4, 3), nn.Linear(4, 3)]
    nets.append(copy.deepcopy(nets[0]))
    for net in nets * 2:
        agree(compiled(net), net, random(2, 4))
    assert spy.counts == (2, 6)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.last = torch.zeros(3)

    def forward(self, x):
        self.total.data.add_(x)
        self.last = self.last * 0.5 + self.total
        return self.last * 2


def test_state_is_carried_from_call_to_call(spy):
    net, twin = Stateful(), Stateful()
    fast = compiled(net)
    for seed in range(6):
        agree(fast, twin, random(3, seed=seed))
        torch.testing.assert_close((net.total, net.last), (twin.total, twin.last))
    assert spy.counts == (2, 6)


def test_a_cache_of_keys_and_values_is_read_and_updated(spy):
    gpt2, token = tiny_gpt2(), torch.tensor([[4]])
    fast = compiled(gpt2)
    for ids in ([1, 2, 3], [7, 8, 9], [4, 5, 6]):
        ours, theirs = (gpt2(torch.tensor([ids])).past_key_values for _ in range(2))
        actual, expected = (
            (model(token, past).logits, [(layer.keys, layer.values) for layer in past.layers])
            for model, past in ((fast, ours), (gpt2, theirs))
        )
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
    assert spy.counts == (1, 2)


@pytest.mark.parametrize(
    ("settings", "dynamic", "cache", "calls"),
    [({"sliding_window": 3}, None, None, 26), ({}, True, "static", 27)],
)
def test_generate_builds_once_for_all_lengths(spy, settings, dynamic, cache, calls):
    net = tiny_decoder("mistral" if settings else "llama", num_hidden_layers=1, **settings)
    generate = functools.partial(net.generate, max_new_tokens=10, do_sample=False, cache_implementation=cache)
    prompts = [torch.arange(3, 3 + length)[None] for length in (4, 7, 5)]
    expected = [*map(generate, prompts)]
    net.forward = compiled(net.forward, dynamic=dynamic)
    torch.testing.assert_close([*map(generate, prompts)], expected)
    assert spy.counts == (1, calls) and set(spy.backends[0]) == {"cpu"}


@pytest.mark.parametrize(("steps", "builds"), [(0, [0, 1, 1, 1]), (2, [1, 1, 2, 2])])
def test_a_prompt_gets_a_build_if_it_comes_twice_in_a_row_or_often(spy, monkeypatch, steps, builds):
    class Memory:
        keys = None

    def model(x, memory):
        memory.keys = torch.cat([torch.empty(0) if memory.keys is None else memory.keys, x * 2])
        return memory.keys.sum()

    monkeypatch.setattr(cache, "_FIRST_WAIT_CALLS", 3)
    fast = compiled(model, dynamic=True)
    for length, count in enumerate(builds, 2):
        ours, theirs = Memory(), Memory()
        for x in random(length), *[random(1)] * steps:
            torch.testing.assert_close(fast(x, ours), model(x, theirs))
        assert len(spy.models) == count


def test_sizes_that_were_equal_may_part(spy):
    def model(x, y):
        return x.T.sum(1) + y.sum(), x.shape[0] * y.shape[0]

    fast = compiled(model)
    for rows, length, builds in (2, 3, 1), (4, 4, 2), (5, 5, 2), (5, 6, 3), (7, 7, 3), (9, 2, 3):
        agree(fast, model, random(rows, 3), random(length))
        assert len(spy.models) == builds


def test_results_that_share_memory_get_a_build_for_each_shape(spy):
    def model(x):
        y = x + 1
        return y, y[1:], x[1:]

    fast = compiled(model, dynamic=True)
    for size in 4, 6:
        agree(fast, model, random(size))
    assert spy.counts == (2, 2)


def test_a_tensor_that_the_graph_holds_is_a_weight_too(spy):
    net = nn.Linear(4, 3)
    torch._dynamo.mark_static_address(net.weight, guard=True)
    fast = compiled(net)
    for _ in range(2):
        agree(fast, net, random(2, 4))
        net.weight.data.mul_(2)
    assert spy.counts == (2, 2)


def test_writes_aliases_and_strides(spy):
    def model(x, gaps, broadcast):
        x[1:].mul_(2)
        y, z = x + gaps, x * broadcast
        return x, x[1], gaps.t(), y[:, 0], y, z[:2, 1:], z[1].expand(2, 3), x + gaps, None

    fast = compiled(model)
    for _ in range(2):
        agree(fast, model, random(5, 4)[1:4].t(), random(4, 7)[:, 1::2], random(3).expand(4, 3))
    assert spy.counts == (1, 2)


def test_views_of_an_argument_that_has_gaps_and_is_no_leaf(spy):
    def model(x):
        return x[1], x.t(), x.contiguous(), x.reshape(-1), x + 1

    x = torch.arange(24.0).reshape(4, 6).requires_grad_()[:, ::2]
    with torch.no_grad():
        results = torch.compile(model, backend="relayx")(x)
        torch.testing.assert_close(results, model(x))
    assert results[0].tolist() == [6, 8, 10]
    assert spy.counts == (1, 1)


def test_a_written_argument_may_overlap_another(spy):
    def model(a, b):
        return a.add_(1) * b

    fast = compiled(model)
    for start in (3, 1):
        x = random(6)
        agree(fast, model, x[:3], x[start : start + 3])
    assert spy.counts == (1, 1)


def test_gradients_are_left_to_eager_with_one_warning(spy, recwarn):
    class Broken(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            torch._dynamo.graph_break()
            return y.relu()

    net, x = Broken(4, 3), random(2, 4)
    fast = compiled(net)
    with torch.enable_grad():
        for _ in range(2):
            torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), net.weight) for f in (fast, net)))
    assert spy.counts == (0, 0) and "torch.no_grad()" in one_warning(recwarn)
    with torch.inference_mode():
        agree(fast, net, x)
    assert spy.counts == (2, 2)


def test_a_graph_may_switch_gradients_off_itself(spy):
    net = nn.Linear(4, 3)
    with torch.enable_grad():
        agree(compiled(model := torch.no_grad()(lambda x: net(x))), model, random(2, 4))
        assert torch.is_grad_enabled() and spy.counts == (1, 1)


def test_tangents_are_kept(recwarn):
    with forward_ad.dual_level():
        y = compiled(lambda x: x * 3)(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [3, 3]
    assert "gradients" in one_warning(recwarn)


def in_bfloat16(x):
    with torch.autocast("cpu"):
        return (x @ x).float()


@pytest.mark.parametrize(
    ("model", "prepare", "cause"),
    [
        (lambda x: torch.fft.fft(x), None, "complex"),
        (lambda x: torch.rand_like(x), None, "rand"),
        (lambda x: functional.dropout(x), None, "training"),
        (in_bfloat16, None, "autocast"),
        (lambda x: x @ x, torch.Tensor.double, "float64"),
        (lambda x: x @ x, lambda x: x.to("meta"), "meta"),
        (lambda x: x.as_strided([2], [3]) + 1, None, "as_strided"),
        (lambda x: x.add_(1), lambda x: x[:, ::2], "gaps"),
        (lambda x: x.contiguous().add_(1) + x, lambda x: x[:, ::2], "gaps"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(spy, recwarn, model, prepare, cause):
    results = []
    for function in compiled(model), model:
        torch.manual_seed(0)
        results.append([function(prepare(random(4, 4)) if prepare else random(4, 4)) for _ in range(2)])
    torch.testing.assert_close(*pytree.tree_map(lambda x: x.shape if x.is_meta else x, results), atol=0, rtol=0)
    assert spy.counts == (0, 0) and cause in one_warning(recwarn)
    assert not torch.is_autocast_enabled("cpu")


def test_only_the_unsupported_ops_run_eagerly(spy, recwarn):
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)

    def model(x):
        y = first(x).relu_()
        middle, _ = torch.fft.fft(y).abs().mode(0)
        return second(y.add_(torch.rand_like(y)) + middle), x.mul_(2)

    results = []
    for function in compiled(model), model:
        torch.manual_seed(0)
        results.append([(*function(x), x) for x in (torch.randn(4, 4) for _ in range(2))])
    torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)
    assert spy.counts == (2, 4) and "leaves some ops" in one_warning(recwarn)


def test_autocast_applies_after_a_build_without_it(spy, recwarn):
    def model(x):
        return x @ x

    agree(fast := compiled(model), model, random(4, 4))
    with torch.autocast("cpu"):
        assert fast(random(4, 4)).dtype == torch.bfloat16
    assert spy.counts == (1, 1) and "autocast" in one_warning(recwarn)

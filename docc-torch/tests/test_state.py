"""Buffers that a model changes: in exports, under torch.compile, and compiled ahead of time."""

import copy
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import docc.exporter
import docc.pytorch
from docc.errors import InputError, OptionError, OutOfRangeError, UnsupportedError
from docc.runtime import GraphExecutor

ROWS, WIDTH = 12, 6

IN_PLACE = [
    "self.a[at] = x",
    "self.a[at] += x",
    "self.a[3] = x[0]",
    "self.a[2:8:3] = x",
    "self.a[:, 1] = 7",
    "self.a[4, 1:3] = x[0, :2]",
    "self.a[2:6][1:3] *= x",
    "self.a.index_add_(0, at, x)",
    "self.a.index_copy_(0, at[:1], x[:1])",
    "self.a.view(-1)[at] = x[:, 0]",
    "self.a.t()[2, at] = x[:, 0]",
    "self.a[0] = self.a[5]",
    "self.a[1:3] = self.a[0:2].clone()",
    "self.b[1].index_copy_(0, at[:1], x[:1])",
    "self.b[0, 5] = self.a[5]",
    "y = y + self.a[at].sum()",
    "old = self.a[5].clone(); self.a[5] = x[1]; y = y + (old * self.a[6]).sum()",
    "y = y + (x @ self.a.T).sum()",
]
OTHERS = [
    "self.a.mul_(0.5)",
    "self.a.copy_(self.b[1])",
    "self.a.copy_(self.a.flip(0))",
    "self.b[0] = self.a",
    "old = self.a.clone(); self.a[at] = x; y = y + (old * self.a).sum()",
    "self.a[0] = self.a[0, :1].expand(6).clone()",
]


def model_of(steps):
    """It ends in a lookup, which fails after all updates if `last` is out of range."""
    source = "def forward(self, x, at, last):\n  y = x.sum()\n"
    source += "".join(f"  {step}\n" for step in steps)
    exec(
        f"{source}  return y + self.a[last].sum() + self.b[:, last].sum(), self.a * 1, self.b * 1",
        scope := {},
    )
    model = type("Changing", (nn.Module,), {"forward": scope["forward"]})()
    model.a, model.b = nn.Buffer(torch.randn(ROWS, WIDTH)), nn.Buffer(torch.randn(2, ROWS, WIDTH))
    return model


def arguments(last=0):
    return torch.randn(2, WIDTH), torch.randperm(ROWS)[:2], torch.tensor([last])


def exported(model, inputs, folder, **options):
    run = GraphExecutor(docc.pytorch.export(model, inputs, folder / "model", **options))
    run.set_output_type("torch")
    return run


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("way", ["export", "torch.compile", "ahead"])
def test_any_sequence_of_updates_agrees_with_eager_mode(tmp_path, way, seed):
    draw = random.Random(f"{way}{seed}")
    steps = draw.choices(IN_PLACE, k=5) + draw.choices(OTHERS, k=seed % 2)
    draw.shuffle(steps)
    model = model_of(steps)
    twin = copy.deepcopy(model)
    if way == "export":
        run = exported(model, arguments(), tmp_path)
    elif way == "ahead":
        run = docc.pytorch.compile(model, arguments(), fallback="error")
    else:
        run = torch.compile(model, backend="docc", options={"fallback": "error"})
    for _ in range(3):
        given = arguments()
        torch.testing.assert_close(
            tuple(run(*given)), twin(*given), rtol=1e-4, atol=1e-4, msg=str(steps)
        )
        with pytest.raises(OutOfRangeError):
            run(*arguments(last=ROWS))
    if way != "export":
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


def test_an_update_writes_only_its_own_elements(compiled):
    def function(tables, x, at):
        y = x.sum()
        for table, step in zip(tables, IN_PLACE, strict=True):
            y = steps[step](table, x, at, y)
        return y

    steps = {}
    for step in IN_PLACE:
        exec(f"def step(self, x, at, y):\n  {step}\n  return y", scope := {})
        steps[step] = scope["step"]
    under_test = compiled(function)
    under_test([model_of([]) for _ in IN_PLACE], *arguments()[:2])
    (graph,) = under_test.graphs
    outputs = [line for line in graph["sdfg"].splitlines() if line.startswith("  output")]
    assert sum("reuses" in line for line in outputs) == len(IN_PLACE) - 2  # Two only read.
    assert not [name for name in graph["kernels"] if f"{ROWS}, {WIDTH}]" in name]


class Memory(nn.Module):
    def __init__(self, rows=8):
        super().__init__()
        self.layer, self.rows = nn.Linear(64, 64), nn.Buffer(torch.zeros(rows, 64))
        self.last = nn.Buffer(torch.zeros(rows, 64))
        self.register_buffer("count", torch.tensor(0), persistent=False)

    def forward(self, x):
        self.rows[self.count + torch.arange(x.shape[0])] = self.layer(x)
        self.count += x.shape[0]
        self.last[: x.shape[0]] = x
        return self.rows.sum(0)

    def peek(self, at):
        return {"row": self.rows[at], "count": self.count.clone()}

    def project(self, x):
        return self.layer(x) * torch.tensor([2.0]).expand(64)


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    torch.manual_seed(0)
    model, x = Memory(), torch.randn(2, 64)
    entries = {"peek": (torch.tensor([0]),), "forward": (x,), "project": {"x": x}}
    shapes = {"forward": ({0: Dim("n", max=8)},), "project": {"x": {0: Dim("n", max=8)}}}
    folder = tmp_path_factory.mktemp("memory")
    return model, docc.pytorch.export(model, None, folder, entries=entries, dynamic_shapes=shapes)


def count_of(session):
    return session.entry("peek")(np.array([0]))[1]


def test_entries_share_state_and_sessions_do_not(memory):
    twin, run, x = copy.deepcopy(memory[0]), GraphExecutor(memory[1]), torch.randn(3, 64)
    assert run.entry_names == ["forward", "peek", "project"] and twin.count == 0
    assert run.entry("peek").output_names == ["row", "count"]
    first, second = run.session(), run.session()
    for rows in (x, x[:1], x):
        np.testing.assert_allclose(first(rows.numpy())[0], twin(rows), atol=1e-4)
    np.testing.assert_allclose(first.entry("peek")(at=[3])[0], twin.rows[3:4], atol=1e-5)
    np.testing.assert_allclose(second.entry("project")(x)[0], twin.project(x), atol=1e-5)
    forked = first.copy()
    forked(x[:1])
    assert list(map(count_of, (first, second, forked, run))) == [7, 0, 8, 0]
    first.reset()
    assert count_of(first) == 0 and not first.entry("peek")([2])[0].any()
    del run
    assert count_of(forked) == 8


def test_a_refused_call_leaves_the_state_as_it_was(memory):
    session, x = GraphExecutor(memory[1]).session(), np.ones((3, 64), np.float32)
    session(x), session(x)
    before = [session.entry("peek")([row])[0] for row in range(8)]
    for error, given in (OutOfRangeError, 2 * x), (InputError, x[:, :9]):
        with pytest.raises(error):
            session(given)
    with pytest.raises(InputError, match="no entry 'poke'; it has 3"):
        session.entry("poke")
    np.testing.assert_array_equal([session.entry("peek")([row])[0] for row in range(8)], before)
    assert count_of(session) == 6


def test_the_executors_own_state_survives_pickling_and_benchmarks_and_new_weights(memory):
    run = GraphExecutor(memory[1])
    run(np.ones((1, 64), np.float32))
    for end_to_end in (False, True):
        run.benchmark(repeat=2, number=3, end_to_end=end_to_end)
    run.load_params({**memory[0].state_dict(), "rows": torch.ones(8, 64)})
    assert count_of(run) == count_of(pickle.loads(pickle.dumps(run))) == 1
    assert not run.entry("peek")([5])[0].any() and run.session().entry("peek")([5])[0].all()
    run.reset()
    assert count_of(run) == 0


def test_entries_share_kernels_and_packed_weights(monkeypatch, tmp_path):
    class Twice(nn.Linear):
        def again(self, input):
            return self.forward(input)

    built, compile_bundle = [], docc.exporter.compile_bundle
    noted = lambda *given: built.append(compile_bundle(*given)) or built[-1]  # noqa: E731
    monkeypatch.setattr(docc.exporter, "compile_bundle", noted)
    model, x = Twice(64, 64), torch.randn(8, 64)
    for names in (["forward"], ["forward", "again"]):
        run = exported(model, None, tmp_path, entries=dict.fromkeys(names, x))
    torch.testing.assert_close(run.entry("again")(x)[0], model(x))
    one, both = (compiled.source for _, (compiled,) in built)
    assert one.count("\nvoid ") == both.count("\nvoid ") > 0
    assert one.count("docc_given") == both.count("docc_given") > 0


@pytest.mark.parametrize("functional", [False, True])
def test_a_program_whose_buffer_is_replaced_or_laid_out_otherwise(tmp_path, functional):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.turned = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.randn(4, 3).t())

        def forward(self, x):
            old, self.mean = self.mean.clone(), self.mean * 0.5 + x
            self.turned[:, 1] += x
            return old, self.turned + 1

    model, x = Average(), torch.randn(3)
    program = torch.export.export(copy.deepcopy(model), (x,))
    run = exported(program.run_decompositions() if functional else program, None, tmp_path)
    for _ in range(3):
        torch.testing.assert_close(tuple(run(x)), model(x))


def test_buffers_that_overlap_cannot_be_state(tmp_path):
    model = model_of(["self.a[at] = x"])
    model.b = model.a.expand(2, -1, -1)
    with pytest.raises(UnsupportedError, match="changes 'a', which shares memory with 'b'"):
        exported(model, arguments(), tmp_path)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (None, {"entries": {"poke": ()}}, "Memory has no method 'poke'"),
        (None, {"entries": {}}, "must map names of methods"),
        ((), {"entries": {"peek": ()}}, "and None here"),
        (None, {"entries": {"peek": ()}, "dynamic_shapes": {"at": {}}}, r"among \['peek'\]"),
    ],
)
def test_wrong_entries_are_named(tmp_path, inputs, options, message):
    with pytest.raises(OptionError, match=message):
        exported(Memory(), inputs, tmp_path, **options)


def stateful(methods, **attributes):
    """A module with these attributes, and a method `name(self, x)` for each text."""
    scope = {}
    for name, text in methods.items():
        exec(f"def {name}(self, x): {text}", scope)
    model = type("Stateful", (nn.Module,), {name: scope[name] for name in methods})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def zeros():
    return nn.Buffer(torch.zeros(2))


@pytest.mark.parametrize(
    "text",
    [
        "old = self.a; self.a = self.a + x; return old",
        "step = x - self.a; self.a = x; return step",
        "self.a, self.b = self.b + x, self.a; return self.a + 10 * self.b",
        "self.calls += 1; self.seen.append(1); self.last = None; return self.a.add_(x) * 1",
    ],
)
def test_buffers_that_are_bound_anew_and_attributes_that_do_not_matter(tmp_path, text):
    model = stateful({"forward": text}, a=zeros(), b=zeros(), calls=0, seen=[])
    twin, run = copy.deepcopy(model), exported(model, torch.ones(2), tmp_path)
    assert not model.a.any() and not model.b.any()
    fast = docc.pytorch.compile(model, torch.ones(2))
    for x in torch.randn(3, 2):
        wanted = twin(x)
        torch.testing.assert_close((run(x)[0], fast(x)), (wanted, wanted))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("self.a[self.at] = x[0]; self.at += 1; return self.a.sum()", "state in Python, in at"),
        ("self.h = x * 1 if self.h is None else self.h + x; return self.h", "in Python, in h"),
        ("self.plain = self.plain + x; return self.plain", "in Python, in plain"),
        ("self.a.data = self.a + x; return self.a * 1", r"assigns to a\.data"),
        ("self.tied = self.tied + x; return self.b * 1", "has a second name"),
        ("self.a.unfold(0, 1, 2)[:] = x[0]; return self.a * 1", "write through `unfold`"),
    ],
)
def test_state_that_tracing_would_lose_is_refused(tmp_path, text, message):
    model = stateful({"forward": text}, a=zeros(), b=zeros(), at=0, h=None, plain=torch.zeros(2))
    model.register_buffer("tied", model.b)
    with pytest.raises(UnsupportedError, match=message):
        exported(model, torch.ones(2), tmp_path)
    assert (model.at, model.h) == (0, None) and not model.a.any()


def test_tensors_outside_the_state_dict_are_told_apart_by_their_memory(tmp_path):
    methods = {
        "forward": "return self.caches.k.add_(x) * 1",
        "other": "return self.caches.v + x",
        "both": "return self.caches.v + x + self.caches.k",
    }
    caches, x = types.SimpleNamespace(k=torch.zeros(2), v=torch.zeros(2)), torch.ones(2)
    run = exported(
        stateful(methods, caches=caches), None, tmp_path, entries=dict.fromkeys(methods, x)
    )
    assert [run.entry(name)(x)[0][0] for name in methods] == [1, 1, 2]

    caches.v = caches.k[:1]
    del methods["both"]
    with pytest.raises(UnsupportedError, match="shares memory"):
        exported(
            stateful(methods, caches=caches), None, tmp_path, entries=dict.fromkeys(methods, x)
        )


def test_an_input_that_an_update_would_reach_is_refused():
    model = model_of(["self.a[at] = x"])
    fast = docc.pytorch.compile(model, given := arguments())
    with pytest.raises(InputError, match="shares memory with a buffer"):
        fast(model.a[:2], *given[1:])

"""`quantize`, as a user meets it."""

import pytest
import torch
from torch import nn

import docc.pytorch
from docc.cli import main
from docc.errors import InputError, OptionError
from docc.runtime import GraphExecutor

ERRORS = {"bf16": (5e-4, 6e-3), "int8": (2e-3, 2e-2), "int4": (4e-2, 0.13)}
"""Of two layers on Gaussian data. Less than the first would mean that nothing was rounded."""


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 40), nn.ReLU()).eval()


def error(got, wanted):
    return float((torch.as_tensor(got) - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("mode", ERRORS)
@torch.no_grad()
def test_each_mode_rounds_as_much_as_it_should(mode):
    model, x = perceptron(), torch.randn(9, 64)
    fast = torch.compile(model, backend="docc", options={"quantize": mode})
    least, most = ERRORS[mode]
    assert fast(x).dtype == torch.float32
    assert least < error(fast(x), model(x)) < most

    model[0].weight.copy_(torch.randn(96, 64) * 100)
    assert least < error(fast(x), model(x)) < most


@pytest.mark.parametrize("mode", ["int8", "int4"])
@torch.no_grad()
def test_each_row_has_its_own_range_and_keeps_its_nan(mode):
    model, x = perceptron(), torch.randn(9, 64)
    x[0, 5], x[1, 0], x[2, 63] = torch.nan, torch.inf, -torch.inf
    x[3], x[4], x[5], x[6] = 0, x[4] * 1e30, x[5] * 1e-42, -x[6].abs()
    got, wanted = docc.pytorch.compile(model, (x,), quantize=mode)(x), model(x)
    assert got[:3].isnan().all()
    for row in range(3, 9):
        assert error(got[row].double(), wanted[row].double()) < 1.5 * ERRORS[mode][1]


@torch.no_grad()
def test_convolutions_export_and_images_do_not_affect_each_other(tmp_path):
    torch.manual_seed(0)
    stem, depthwise = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16)
    dense = nn.Conv2d(16, 24, 3, padding=1)
    model = nn.Sequential(stem, nn.ReLU(), depthwise, dense, nn.BatchNorm2d(24)).eval()
    x = torch.randn(2, 3, 12, 12)
    run = GraphExecutor(docc.pytorch.export(model, (x,), tmp_path / "m", quantize="int8"), "cpu")
    (got,) = run(x.numpy())
    assert 1e-3 < error(got, model(x)) < 2e-2

    x[1, 0, 4, 4] = torch.inf
    (spoilt,) = run(x.numpy())
    assert (spoilt[0] == got[0]).all()
    assert torch.as_tensor(spoilt[1]).isnan().all()


@torch.no_grad()
def test_the_command_quantizes(tmp_path):
    model, x = perceptron(), torch.randn(9, 64)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    main(["compile", str(tmp_path / "m.pt2"), "-o", str(tmp_path / "m"), "--quantize", "int8"])
    least, most = ERRORS["int8"]
    assert least < error(GraphExecutor(tmp_path / "m", "cpu")(x.numpy())[0], model(x)) < most


@pytest.mark.parametrize("mode", ["int3", "INT8", "", True, torch.int8])
def test_an_unknown_mode_is_refused(mode, tmp_path):
    model, x = perceptron(), torch.randn(1, 64)
    with pytest.raises(OptionError, match=r'quantize must be None or one of .*"int8"'):
        docc.pytorch.compile(model, (x,), quantize=mode)
    with pytest.raises(OptionError, match="quantize must be"):
        docc.pytorch.export(model, (x,), tmp_path / "m", quantize=mode)


def exported(path, model, x, **options):
    run = GraphExecutor(docc.pytorch.export(model, (x,), path, quantize="int8", **options), "cpu")
    return run, lambda x: torch.as_tensor(run(x.numpy())[0])


@torch.no_grad()
def test_calibration_sets_outliers_apart_and_outlives_new_weights(tmp_path, caplog):
    model, gains = perceptron(), torch.ones(64)
    gains[7] = 60
    data, x = torch.randn(20 * 9, 64) * gains, torch.randn(9, 64) * gains
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), batch_size=9)
    run, fixed = exported(tmp_path / "fixed", model, x, calibration=loader)
    assert "from floating point, on 8 of the samples" in caplog.text
    assert error(fixed(x), model(x)) < 0.04
    steps = run.params["docc.steps0"]
    assert steps[7] > 3 * steps[0] == 3 * steps[8]

    model[2].weight.neg_()
    run.load_params({name: weight.numpy() for name, weight in model.state_dict().items()})
    assert error(fixed(x), model(x)) < 0.04
    steps = run.params["docc.steps0"]
    assert steps[7] > 3 * steps[0] == 3 * steps[8]


@torch.no_grad()
def test_calibrated_values_saturate_but_nan_shows(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Conv1d(8, 5, 3, padding=1), torch.rand(6, 8, 4) * 2 - 1
    sample = x.clone()
    sample[0], sample[1] = 1, -1
    _, fixed = exported(tmp_path / "m", model, x, calibration=iter([(sample,)]))
    x[0, 0, 0], x[1, 7, 3], x[2, 1], x[3, 2], x[4] = torch.nan, -torch.inf, 3e38, -1e10, x[4] * 3
    assert fixed(x)[0].isnan().all()
    assert error(fixed(x)[1:], model(x[1:].clamp(-1, 1))) < 0.015


@torch.no_grad()
def test_calibrated_images_stay_bytes_through_a_residual_and_keep_their_nan(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))

        def forward(self, x):
            first, second, third = self.convs
            y = first(x).relu()
            return third((second(y) + y).relu())

    torch.manual_seed(0)
    model, x = Residual(), torch.randn(3, 16, 9, 7)
    _, fixed = exported(tmp_path / "m", model, x, calibration=[x])
    assert 1e-3 < error(got := fixed(x), model(x)) < 0.03
    x[1, 15, 8, 6] = torch.nan
    assert fixed(x)[1].isnan().all()
    assert torch.equal(fixed(x)[::2], got[::2])


@torch.no_grad()
def test_excluded_modules_stay_exact(tmp_path):
    model, x = Branches(), torch.randn(9, 64)
    _, run = exported(tmp_path / "m", model, x, exclude=["head"], calibration=[{"x": x}])
    kept, rounded = map(error, run(x), model(x))
    assert kept < 1e-5 < 1e-3 < rounded < 0.03


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, OptionError, "calibration is empty"),
        ({"calibration": 3}, OptionError, "calibration must give samples"),
        ({"calibration": [], "quantize": "int4"}, OptionError, 'needs quantize="int8"'),
        ({"calibration": [torch.ones(1, 64), torch.ones(1, 63)]}, InputError, "sample 1: .*63"),
        ({"calibration": [torch.full((1, 64), torch.nan)]}, InputError, "sample 0 .* NaN"),
        ({"exclude": ["hed"]}, OptionError, "'hed', but no module"),
        ({"exclude": "0"}, OptionError, "must be a list"),
        ({"exclude": ["0"], "quantize": None}, OptionError, "quantize is None"),
    ],
)
def test_bad_calibration_and_exclusion_are_refused(options, kind, message, tmp_path):
    options = {"quantize": "int8", **options}
    with pytest.raises(kind, match=message):
        docc.pytorch.export(perceptron(), (torch.ones(1, 64),), tmp_path / "m", **options)
    assert not (tmp_path / "m").exists()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.head2 = perceptron(), perceptron()

    def forward(self, x):
        return torch.stack([self.head(x), self.head2(x)])


@pytest.mark.parametrize("ahead", [False, True])
@torch.no_grad()
def test_compiled_models_take_exclude_too(ahead):
    def compiled(*exclude):
        options = {"quantize": "int8", "exclude": exclude}
        if ahead:
            return docc.pytorch.compile(model, (x,), **options)(x)
        torch.compiler.reset()
        return torch.compile(model, backend="docc", options=options)(x)

    model, x = Branches(), torch.randn(9, 64)
    kept, rounded = map(error, compiled("head.0", "head.*.weight"), model(x))
    assert kept < 1e-5 < 1e-3 < rounded < 0.03
    with pytest.raises(Exception, match="'hed', but no module"):
        compiled("hed")


@torch.no_grad()
def test_explain_gives_each_layer_its_precision_and_its_share_of_the_error():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 64), nn.Linear(64, 8)).eval()
    x, options = torch.randn(9, 64), {"quantize": "int4", "exclude": ["2"]}
    report = docc.pytorch.explain(model, x, options=options, runs=1)
    rounding = report.graphs[0].rounding
    assert [(layer.name, layer.precision) for layer in rounding.layers] == [
        ("0", "int4 in groups of 32"),
        ("1", "int8"),
        ("2", "float32"),
    ]
    first, second, third = map(rounding.share, rounding.layers)
    assert first > 0.9 and second > 0 and third == 0
    got = torch.compile(model, backend="docc", options=options)(x)
    assert rounding.error == pytest.approx(error(got, model(x)), rel=0.01)
    assert "int4 in groups of 32" in repr(report) and f"{first:.1%}" in report.html()


@torch.no_grad()
def test_calibration_removes_bias_and_leaves_rare_large_values_to_their_rows(tmp_path):
    def tokens():
        x = torch.randn(400, 64) + offsets
        x[0] += 50 * torch.randn(1).sign() * torch.eye(64)[3]
        return x

    torch.manual_seed(0)
    model, offsets = nn.Linear(64, 32), 30 * torch.randn(64)
    labelled = [(tokens(), torch.zeros(400)), {"input": tokens(), "labels": torch.zeros(400)}]
    run, rounded = exported(tmp_path / "m", model, tokens(), calibration=labelled)
    assert "docc.factors0" in run.params and "docc.steps0" not in run.params
    for _ in range(2):
        x = tokens()
        x[1] = offsets + 100 * torch.randn(64)
        assert max(map(error, rounded(x) - model(offsets), model(x) - model(offsets))) < 0.04
        model.reset_parameters()
        run.load_params(model.state_dict())


@torch.no_grad()
def test_a_convolution_that_fixed_steps_would_ruin_stays_in_floats(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Conv1d(8, 4, 1), torch.randn(1, 8, 4000)
    model.weight[:, 1:] = 0
    x[0, 1:, 0] = 300
    _, run = exported(tmp_path / "m", model, x, calibration=[x])
    assert error(run(x), model(x)) < 1e-5


@torch.no_grad()
def test_masks_and_plain_integer_matrices_are_not_rounded():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = nn.Buffer(torch.full((256, 256), -torch.inf).triu(1))
            self.picks = nn.Buffer((torch.rand(256, 64) < 0.02).byte())

        def forward(self, x, positions):
            return x + self.mask[positions], x @ self.picks.float()

    model, inputs = Tables(), (torch.randn(2, 256), torch.tensor([3, 200]))
    inputs[0][0, 0] = 250_000
    got, wanted = docc.pytorch.compile(model, inputs)(*inputs), model(*inputs)
    torch.testing.assert_close(got, wanted)
    assert torch.equal(docc.pytorch.compile(model, inputs, quantize="int8")(*inputs)[0], wanted[0])


@torch.no_grad()
def test_unsigned_weights_with_steps_do_not_magnify_the_rounding_of_activations():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.levels = nn.Buffer(torch.randint(3, (256, 64), dtype=torch.uint8))
            self.steps = nn.Buffer(torch.rand(64))

        def forward(self, x):
            return x @ (self.levels * self.steps)

    model, x = Scaled(), torch.randn(4, 256)
    assert error(docc.pytorch.compile(model, (x,))(x), model(x)) < 1e-4

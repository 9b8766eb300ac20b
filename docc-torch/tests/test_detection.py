"""Operators that read or count at places that come from data."""

import pytest
import torch


@pytest.fixture
def ops():
    return pytest.importorskip("torchvision.ops")


def test_roi_align(compiled, ops):
    def function(x, boxes):
        return ops.roi_align(x, boxes, (3, 2), 0.5, 2), ops.roi_align(x, boxes, 4, 1.0, 3, True)

    corners = torch.rand(40, 2) * 30 - 8
    boxes = torch.cat([torch.randint(2, (40, 1)), corners, corners + torch.rand(40, 2) * 12], 1)
    boxes[:2, 1:] = torch.tensor([[0, 0, 11, 9], [3, 3, 3, 3]])
    x, function = torch.randn(2, 5, 9, 11), compiled(function)
    function.check(x, boxes)
    boxes[7, 0] = 2
    with pytest.raises(IndexError):
        function(x, boxes)


def test_roi_align_with_a_grid_that_follows_the_box(compiled, ops):
    def function(x, boxes):
        return ops.roi_align(x, boxes, (3, 2), 0.5), ops.roi_align(x, boxes, 2, aligned=True)

    corners = torch.rand(40, 2) * 30 - 8
    boxes = torch.cat([torch.randint(2, (40, 1)), corners, corners + torch.rand(40, 2) * 25], 1)
    boxes[:2, 1:] = torch.tensor([[0, 0, 12, 8], [3, 3, 3, 3]])
    x, function = torch.randn(2, 5, 9, 11), compiled(function)
    function.check(x, boxes)
    function.check(x, boxes[:0])
    boxes[7, 3] = 1e9
    with pytest.raises(IndexError):
        function(x, boxes)


def test_deform_conv2d(compiled, ops):
    def function(x, offsets, weight, bias, mask):
        geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return (
            ops.deform_conv2d(x, offsets, weight, bias, mask=mask, **geometry),
            ops.deform_conv2d(x, offsets[:, :12].round(), weight, **geometry),
        )

    shapes = (2, 6, 7, 8), (2, 36, 4, 6), (4, 3, 3, 2), (4,), (2, 18, 4, 6)
    compiled(function).check(*map(torch.randn, shapes))


def test_histc(compiled):
    edges = torch.arange(-30, 31) / 10
    x = torch.cat([torch.randn(500), edges, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    compiled(
        lambda x: (x.histc(7, -2.1, 1.4), x.histc(40, -2, 2), x.double().histc(3, 0, 2))
    ).check(x)


def test_non_maximum_suppression_exports_after_a_threshold(exported, ops):
    batched_nms = ops.batched_nms

    class Head(torch.nn.Module):
        def forward(self, boxes, scores, labels):
            sure = scores > 0.3
            kept = ops.nms(boxes[sure], scores[sure], 0.4)
            by_class = batched_nms(boxes[sure] - 20, scores[sure], labels[sure], 0.2)
            return boxes[sure][kept[:20]], by_class

    torch.manual_seed(0)
    corners = torch.rand(90, 2) * 30
    boxes = torch.cat([corners, corners + torch.rand(90, 2) * 20], 1)
    scores, labels = torch.rand(90).round(decimals=1), torch.randint(3, (90,))
    run = exported(Head(), (boxes, scores, labels))
    for given in [(boxes, scores), (boxes, scores * 0), (boxes[:1].expand(90, 4), scores)]:
        torch.testing.assert_close(tuple(run(*given, labels)), Head()(*given, labels))


def test_many_boxes_are_suppressed_class_by_class(exported, ops):
    class Head(torch.nn.Module):
        def forward(self, boxes, scores, labels):
            return ops.batched_nms(boxes, scores, labels, 0.3)

    corners = torch.randint(-30, 5, (1200, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(1, 12, (1200, 2))], 1)
    inputs = boxes, torch.randperm(1200).float(), torch.randint(4, (1200,))
    torch.testing.assert_close(exported(Head(), inputs)(*inputs), [Head()(*inputs)])


def test_a_whole_detector(exported, ops):
    from torchvision.models.detection import FasterRCNN, anchor_utils

    class Levels(torch.nn.Conv2d):
        def forward(self, x):
            features = super().forward(x)
            return {"0": features, "1": features[..., ::2, ::2]}

    model = FasterRCNN(
        Levels(3, 4, 8, 8),
        num_classes=3,
        min_size=32,
        rpn_anchor_generator=anchor_utils.AnchorGenerator([[8], [16]], [[1.0]] * 2),
        rpn_post_nms_top_n_test=8,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=16),
    ).eval()
    run = exported(model, ([torch.rand(3, 32, 32)],))
    image = torch.rand(3, 32, 32) * 8
    (wanted,) = model([image])
    assert len(wanted["boxes"]) > 2
    torch.testing.assert_close(run(image), [*wanted.values()], rtol=1e-4, atol=1e-4)


def test_masks_are_pasted_into_their_boxes(exported, ops):
    from torchvision.models.detection import transform

    class Paster(torch.nn.Module):
        def forward(self, masks, boxes, scores):
            return transform.paste_masks_in_image(masks[scores > 0], boxes[scores > 0], (23, 37))

    corners = (torch.rand(30, 2, 2) * torch.tensor([37, 23])).sort(1).values
    masks, boxes, scores = torch.rand(30, 1, 6, 6), corners.flatten(1), torch.randn(30)
    boxes[:3] = torch.tensor([[0, 0, 37, 23], [5, 5, 5, 5], [36.5, 22.5, 37, 23]])
    run = exported(Paster(), (masks, boxes, scores))
    for chosen in (scores, scores.abs(), -scores.abs(), 0.5 - torch.arange(30)):
        torch.testing.assert_close(run(masks, boxes, chosen), [Paster()(masks, boxes, chosen)])

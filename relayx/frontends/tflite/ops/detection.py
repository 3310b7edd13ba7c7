"""Suppression of boxes, and the post-processing of SSD. Results have a fixed length, and 0 past their count."""

import math

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import reductions, selection
from relayx.frontends.common.values import Value, constant, emit
from relayx.frontends.tflite.ops.registry import custom, on_values
from relayx.frontends.tflite.tensors import Tensor


def _real(x: Tensor) -> Value:
    return x.centred().astype("float32") * x.scale if x.is_quantised else x.value


def _first(x: Value, axis: int, count: int, fill: float) -> Value:
    """Cuts or pads an axis to `count`."""
    return tk.pad(x, [(0, count - size if other == axis else 0) for other, size in enumerate(x.shape)], fill)


@on_values("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def best_boxes(
    boxes: Value, scores: Value, limit: Value, overlap: Value, least_score: Value, sigma: Value | None = None
) -> list[Value]:
    """Returns the boxes' indices, their scores if there is a `sigma`, and their count. Equal overlap suppresses."""
    first, second = tk.narrow(boxes, 1, 0, 2), tk.narrow(boxes, 1, 2, 4)
    ordered = tk.unsqueeze(tk.concat([tk.minimum(first, second), tk.maximum(first, second)], 1), 0)
    if overlap.array is not None and (not sigma or sigma.array == 0):
        bound = constant(np.nextafter(overlap.array, np.float32(-np.inf)))
        kept = tk.squeeze(selection.suppress(ordered, tk.unsqueeze(scores, 0, 1), limit, least_score, bound), 0, 1)
        own = tk.take(tk.concat([scores.like([0]), scores], 0), kept + 1, 0)
    else:
        kept, own = selection.suppress_softly(ordered, scores, limit, least_score, overlap, sigma or scores.like(0))
    places = tk.minimum(tk.positions(*tk.unpack(tk.reshape(limit, [1]), "max_output_size")), tk.extent(boxes, 0))
    kept, own = (tk.take(tk.concat([x, x.like([fill])], 0), places, 0) for x, fill in ((kept, -1), (own, 0)))
    count = tk.reduce("Sum", (kept >= 0).astype("int32"), [0], keepdims=0)
    return [tk.maximum(kept, 0), *([own] if sigma else []), count]


@custom("TFLite_Detection_PostProcess")
def detect(
    encodings: Tensor,
    predictions: Tensor,
    anchors: Tensor,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    """Decodes boxes against their anchors, and returns the best ones' corners, classes, scores and count."""
    (batch, _, labels), each = predictions.value.shape, max_classes_per_detection
    if batch != 1 or labels - num_classes not in (0, 1) or min(max_detections, each, num_classes) < 1:
        raise tk.invalid(f"it cannot find {max_detections} boxes of {num_classes} classes in {predictions.value}")
    offsets = tk.narrow(tk.squeeze(_real(encodings), 0), 1, 0, 4) / [y_scale, x_scale, h_scale, w_scale]
    origins, sizes = tk.narrow(_real(anchors), 1, 0, 2), tk.narrow(_real(anchors), 1, 2, 4)
    centres, halves = (
        tk.narrow(offsets, 1, 0, 2) * sizes + origins,
        emit("Exp", tk.narrow(offsets, 1, 2, 4)) * sizes / 2,
    )
    boxes = tk.concat([centres - halves, centres + halves], 1)
    scores = tk.narrow(tk.squeeze(_real(predictions), 0), 1, labels - num_classes, labels)
    # A score that equals the threshold passes.
    bounds = constant(np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf))), constant(nms_iou_threshold)

    def suppress(rows: Value, limit: int) -> Value:
        kept = selection.suppress(tk.unsqueeze(boxes, 0), tk.unsqueeze(rows, 0), constant(limit), *bounds)
        return _first(tk.squeeze(kept, 0), 1, min(limit, boxes.shape[0]), -1)

    if use_regular_nms:
        kept, classes, best = _of_all_classes(
            suppress(tk.transpose(scores, [1, 0]), detections_per_class), scores, max_detections
        )
        count = tk.reduce("Sum", (kept >= 0).astype("float32"), [0])
    else:
        kept = tk.squeeze(suppress(tk.unsqueeze(tk.reduce("Max", scores, [1], keepdims=0), 0), max_detections), 0)
        count = tk.reduce("Sum", (kept >= 0).astype("float32"), [0])
        best, classes = reductions.top_k(tk.take(scores, tk.maximum(kept, 0), 0), min(each, num_classes))
        kept = tk.broadcast_to(tk.unsqueeze(kept, 1), best.shape)
        kept, classes, best = (tk.reshape(_first(x, 1, each, -1), [-1]) for x in (kept, classes, best))
    results = tk.take(boxes, tk.maximum(kept, 0), 0), classes.astype("float32"), best
    masked = (tk.where(tk.along(kept >= 0, 0, x.rank), x, 0) for x in results)
    return [*(tk.unsqueeze(_first(x, 0, max_detections * each, 0), 0) for x in masked), count]


def _of_all_classes(kept: Value, scores: Value, count: int) -> tuple[Value, Value, Value]:
    """Returns the box, the class and the score of the best of what each class has kept. A box of -1 is none."""
    classes, length = kept.shape
    places = tk.maximum(kept, 0) * classes + np.arange(classes)[:, None]
    own = tk.where(kept >= 0, tk.take(tk.reshape(scores, [-1]), places, 0), -math.inf)
    best, order = reductions.top_k(tk.reshape(own, [-1]), min(count, classes * length))
    return tk.take(tk.reshape(kept, [-1]), order, 0), order / length, best

"""Boxes and detectors. MXNet's names for their inputs and settings are those of `ops`."""

from refold.mx.ops.registry import operator
from refold.ops import boxes, detection

operator("_contrib_box_nms", "_contrib_box_non_maximum_suppression", outputs=lambda _: ["output0"])(
    boxes.box_nms
)
operator("_contrib_box_iou")(boxes.box_iou)
operator("_contrib_bipartite_matching", outputs=lambda _: ["output0", "output1"])(
    boxes.bipartite_matching
)
operator("_contrib_box_encode", outputs=lambda _: ["output0", "output1"])(boxes.box_encode)
operator("_contrib_box_decode")(boxes.box_decode)

operator("_contrib_MultiBoxPrior")(detection.multibox_prior)
operator("_contrib_MultiBoxTarget", outputs=lambda _: ["loc_target", "loc_mask", "cls_target"])(
    detection.multibox_target
)
operator("_contrib_MultiBoxDetection")(detection.multibox_detection)
operator(
    "_contrib_Proposal",
    "_contrib_MultiProposal",
    shapes=lambda _, ins, outs: ins[2].learn_shape(((ins[0].shape or [None])[0], 3)),
    outputs=lambda settings: ["output", "score"][: 1 + settings.output_score],
)(detection.proposal)
operator("ROIPooling")(detection.roi_pooling)
operator("_contrib_ROIAlign")(detection.roi_align)
operator("_contrib_PSROIPooling")(detection.position_sensitive_pooling)

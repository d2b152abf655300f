"""Ultralytics' RT-DETR: a YOLO layer list that ends in a transformer decoder."""

from torch import nn

from detbake.core.settings import DEFAULT_MAX_DET, Preprocess
from detbake.models.families.yolo.network import (
    YoloNetwork,
    detection_head,
    input_channels,
    is_ultralytics,
    layer_kinds,
    require_known_code,
)
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.heads.query import QueryDecoder
from detbake.models.layers.blocks import Wired
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.model import Model, guessed_size

_HEAD, _SIZE = "RTDETRDecoder", (640, 640)


def is_rtdetr(checkpoint: Checkpoint) -> bool:
    """Whether it is Ultralytics' and ends in RT-DETR's head, whatever its backbone."""
    return is_ultralytics(checkpoint) and _HEAD in layer_kinds(checkpoint)


def load(checkpoint: Checkpoint) -> Model:
    """Rebuild it or, if it is trusted, take its own forward pass."""
    saved, head, _ = detection_head(checkpoint, (_HEAD,))
    require_known_code(saved)
    if saved.is_live:
        vars(head.record).update(export=False, shapes=[])
        # After its detections it gives the boxes and the logits of the last layer, each as [1, B, Q, ...].
        network = Wired(lambda m, x: [table[0] for table in m.model(x)[1][:2]], model=saved.record.float())
    else:
        body = YoloNetwork(saved, [[nn.Identity()] for _ in head.setting("f")])
        network = Wired(lambda m, x: m.head(m.body(x)), body=body, head=rebuild(head))
    decoder = QueryDecoder()
    return Model(
        network=network,
        decoder=decoder,
        classes=head.setting("nc"),
        preprocess=Preprocess(placement="stretch"),
        nms=decoder.selection(min(head.setting("num_queries"), DEFAULT_MAX_DET)),
        size=_SIZE,
        stride=32,
        assumptions=(guessed_size(_SIZE),),
        reference="own_network" if saved.is_live else "rebuild",
        channels=input_channels(saved),
        may_freeze_size=True,
    )

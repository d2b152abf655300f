"""`Tracker`: the same id for an object in every frame."""

import itertools
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError
from detbake.core.settings import Color
from detbake.deploy.detector import Detector
from detbake.deploy.thresholds import LEFT_OUT, apply_thresholds
from detbake.images.reading import ImageLike

log = logging.getLogger(__name__)

LOW_CONF = 0.1
"""ByteTrack follows a partly hidden object by detections down to this score."""
_LOST_FRAMES = 30
"""A track ends after so many frames without a detection."""
_LEAST_IOU = 0.1
"""Between a track's predicted box and a detection. It is low enough for small objects at 10 frames a second."""
_RESPONSE = 0.4
"""How closely the Kalman filter follows each detection, from 0 to 1."""


class Tracker:
    """Detects in the frames of one video, in order, and follows the objects with ByteTrack.

    The results are the detector's own, with `track_ids`. Lower scores only keep tracks alive, and are not returned.
    An object gets its id, from 1, in the second frame that shows it, or in the video's first. An id keeps its class.

    Args:
        detector: Its thresholds at this moment decide which detections are returned and can start a track.

    Raises:
        DetbakeError: The extra `track` is not installed.
    """

    conf: dict[int, float]
    """The lower thresholds to detect with, for `update`."""

    def __init__(self, detector: Detector) -> None:
        try:
            from edgefirst.tracker import ByteTrack
        except ImportError as error:
            raise DetbakeError('tracking needs its extra: pip install "detbake[track]"') from error
        self._detector, self._thresholds, self._byte_track = detector, detector.thresholds, ByteTrack
        if (low := max(LOW_CONF, detector.lowest_conf)) > LOW_CONF:
            log.warning(
                "%s gives no score under %g, so partly hidden objects will lose their tracks more often; build or "
                "export the model with --conf %g, and run it with --conf %g",
                *(detector.runtime, low, LOW_CONF, detector.conf),
            )
        self.conf = {n: min(low, conf) for n, conf in enumerate(self._thresholds.tolist()) if conf != LEFT_OUT}
        self._by_class: dict[int, Any] = {}
        self._ids: dict[str, int] = {}
        self._new_ids, self._frame = itertools.count(1), 0

    def __call__(self, frame: ImageLike, color: Color | None = None) -> Detections:
        """Detect and track in the next frame. The arguments and errors are those of calling the `Detector`."""
        return self.update(self._detector(frame, color, conf=self.conf))

    def update(self, found: Detections) -> Detections:
        """Track the next frame's detections, which should have been made with `conf=tracker.conf`."""
        for class_id in set(found.class_ids.tolist()) - self._by_class.keys():
            conf = float(self._thresholds[class_id])
            self._by_class[class_id] = self._byte_track(conf, _LEAST_IOU, _RESPONSE, _LOST_FRAMES)
        track_ids, has_area = np.full(len(found), -1, np.int32), (found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)
        active = set()
        for class_id, tracker in sorted(self._by_class.items()):
            rows = np.flatnonzero(has_area & (found.class_ids == class_id))
            # Its clock is the count of frames, since its filter also takes one step for each.
            tracks = tracker.update(found.boxes[rows], found.scores[rows], np.zeros(len(rows), np.uintp), self._frame)
            for row, track in zip(rows, tracks, strict=True):
                is_returned = found.scores[row] >= np.float32(self._thresholds[class_id])
                if track is not None and is_returned and (track.created < self._frame or self._frame == 0):
                    track_ids[row] = self._ids[track.uuid] = self._ids.get(track.uuid) or next(self._new_ids)
            if alive := {track.info.uuid for track in tracker.get_active_tracks()}:
                active |= alive
            else:
                del self._by_class[class_id]
        self._ids = {uuid: number for uuid, number in self._ids.items() if uuid in active}
        self._frame += 1
        return apply_thresholds(replace(found, track_ids=track_ids), self._thresholds)

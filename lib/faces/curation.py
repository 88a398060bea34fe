"""Which faces of a video make training data: by score_sync's scores, or else by their sizes."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadFile
from ..files import read_text
from .finders import same_face
from .tracking import FPS

MIN_CONFIDENCE = 0.23  # the default of --min-confidence
SEARCH_EDGE = 15  # frames; for lines that do not state `at_edge`
SILENCE = 1e-4  # the peak of audio that counts as none
MUCH_LARGER = 1.5  # times as wide
MAX_SHARED = 0.1  # of a clip's time, with a face of like size in view


@dataclass
class Span:
    """When and where a face is in view."""

    start: float  # seconds
    end: float
    box: list[int]
    face_size: int

    def shared_with(self, other: "Span") -> float:
        """The share of this span's time that the other covers."""
        overlap = min(self.end, other.end) - max(self.start, other.start)
        return max(overlap, 0) / (self.end - self.start)


@dataclass
class Score:
    offset_frames: int
    confidence: float
    at_edge: bool  # of the search
    span: Span | None = None  # None: of the whole video


def span_of(start: int, boxes: np.ndarray, fps: float = FPS) -> Span:
    """From the index of a face's first frame, and its boxes [frames, 4]."""
    box = np.median(boxes, 0).round().astype(int).tolist()
    face_size = round(float(np.median(boxes[:, 2] - boxes[:, 0])))
    return Span(round(start / fps, 3), round((start + len(boxes)) / fps, 3), box, face_size)


def too_small(span: Span, min_face: int) -> str:
    if span.face_size >= min_face:
        return ""
    return f"the face is too small ({span.face_size} px wide; --min-face is {min_face})"


def contested(span: Span, spans: list[Span]) -> str:
    """Without scores: why this face cannot be taken for the speaker, if so."""
    others = [other for other in spans if other is not span]

    def shared(scale: float) -> float:
        large = (other for other in others if other.face_size > scale * span.face_size)
        return sum(map(span.shared_with, large))

    if shared(MUCH_LARGER) > MAX_SHARED:
        return "a face beside a much larger one was left out"
    if shared(1 / MUCH_LARGER) > MAX_SHARED:
        return "several faces of like size are in view, and only --scores can tell who speaks"
    return ""


def outscored(score: Score, scores: list[Score]) -> bool:
    """Whether the audio fits other faces better for most of this one's time."""
    better = [other.span for other in scores if other.span and other.confidence > score.confidence]
    return score.span is not None and sum(map(score.span.shared_with, better)) > 0.5


def rejected(score: Score, scores: list[Score], min_confidence: float) -> str:
    """With scores: why this face is left out, if so."""
    if outscored(score, scores):
        return "a face that does not speak was left out"
    if score.at_edge:
        return f"its offset of {score.offset_frames} frames lies at the edge of the search"
    if score.confidence < min_confidence:
        return f"sync confidence {score.confidence} is below {min_confidence}"
    return ""


def find_span(span: Span, spans: list[Span]) -> int | None:
    """Which of `spans` shows this face for the most of its time, and for over a third."""
    shares = [span.shared_with(other) for other in spans]
    for index in np.flatnonzero(shares):
        shares[index] *= same_face(np.array(span.box), np.array(spans[index].box))
    return int(np.argmax(shares)) if max(shares, default=0) > 1 / 3 else None


def _scores_in(row: dict[str, Any]) -> list[Score]:
    def score(fields: dict[str, Any], span: Span | None = None) -> Score:
        if math.isnan(confidence := float(fields["confidence"])):
            raise ValueError
        offset = int(fields["offset_frames"])
        at_edge = bool(fields.get("at_edge", abs(offset) == SEARCH_EDGE))
        return Score(offset, confidence, at_edge, span)

    scores = []
    for track in row.get("tracks", []):
        if track["box"] is None:  # from --cropped, which tracks no face
            return [score(row)]
        for part in track.get("parts", [track]):
            left, top, right, bottom = map(int, part["box"])
            box = [left, top, right, bottom]
            span = Span(float(part["start"]), float(part["end"]), box, int(part["face_size"]))
            if not span.start < span.end:
                raise ValueError
            scores.append(score(part, span))
    return scores or [score(row)]


def read_scores(path: Path) -> dict[str, list[Score]]:
    """score_sync's output, by each video's real path."""
    scores = {}
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                row = json.loads(line)
                scores[os.path.realpath(row["path"])] = _scores_in(row)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            is_cut = number == len(lines) and isinstance(error, json.JSONDecodeError)
            if not (is_cut and scores):  # score_sync was stopped, and that video has no score
                raise BadFile(path, f"line {number} is not a line that score_sync writes") from None
    return scores

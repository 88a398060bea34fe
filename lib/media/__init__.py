"""All decoding and encoding of sound and video, through PyAV.

Pictures are uint8 RGB arrays [height, width, 3], upright and with square pixels. Sound is
float32 [channels, samples]. A video's clock starts at its first frame, for picture and sound.
Anything wrong with a file raises BadFile.
"""

from lib.media.sound import (
    has_sound,
    read_sound,
    read_soundtrack,
    resample,
    sound_info,
    stream_sound,
    write_sound,
)
from lib.media.video import (
    count_frames,
    frame_rate,
    read_frames,
    read_picture,
    resize,
    write_picture,
    write_video,
)

__all__ = [
    "count_frames",
    "frame_rate",
    "has_sound",
    "read_frames",
    "read_picture",
    "read_sound",
    "read_soundtrack",
    "resample",
    "resize",
    "sound_info",
    "stream_sound",
    "write_picture",
    "write_sound",
    "write_video",
]

PICTURE_SUFFIXES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv".split()
)
AUDIO_SUFFIXES = VIDEO_SUFFIXES | frozenset(
    """.aac .ac3 .aif .aifc .aiff .amr .ape .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg
    .opus .sph .w64 .wav .wma .wv""".split()
)

"""Writes media with PyAV alone, with content that says which frame or sample it is."""

from fractions import Fraction

import av
import numpy as np

BITS = 8
QUICK = {
    "libx264": {"preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:scenecut=0"},
    "libvpx": {"deadline": "realtime"},
    "libvpx-vp9": {"deadline": "realtime"},
}


def numbered(index, height=48, width=64):
    """Black and white bars that spell `index`, under a moving ramp."""
    bars = 255 * (index >> np.arange(BITS) & 1).repeat(width // BITS)
    image = np.tile(bars, (height, 1))
    image[: height // 3] = (4 * (np.arange(width) + index)) % 256
    return image.astype(np.uint8)[..., None].repeat(3, 2)


def numbers(frames):
    rows = (frame[-4, :, 1].reshape(BITS, -1).mean(1) for frame in frames)
    return [int((row > 128) @ 2 ** np.arange(BITS)) for row in rows]


def noise(seed, seconds, rate=16000, channels=1):
    """Low in pitch, so that lossy codecs keep it."""
    white = np.random.default_rng(seed).normal(0, 0.4, (channels, round(seconds * rate)))
    window = np.hanning(rate // 1000 + 2)
    return np.stack([np.convolve(row, window / window.sum(), "same") for row in white]).astype("f4")


def add_audio(container, codec, audio, rate, start=0, layout=None, options=None, **settings):
    """Adds a stream, and returns a function that gives its packets."""
    layout = layout or f"{len(audio)}c"
    options = {"strict": "experimental"} | (options or {})
    stream = container.add_stream(codec, rate, options, layout=layout)
    stream.bit_rate = 64000
    for name, value in settings.items():
        setattr(stream, name, value)

    def packets():
        for at in range(0, audio.shape[1], 1024):
            piece = np.ascontiguousarray(audio[:, at : at + 1024].T, np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
            frame.sample_rate = rate
            frame.time_base = Fraction(1, rate)
            frame.pts = round(start * rate) + at
            yield from stream.encode(frame)
        yield from stream.encode(None)

    return packets


def write_audio(path, codec, audio, rate=16000, muxer=None, **settings):
    with av.open(str(path), "w", container_options=muxer) as container:
        container.mux(list(add_audio(container, codec, audio, rate, **settings)()))
    return path


def write_video(
    path,
    images,
    codec="libx264",
    fps=25,
    times=None,
    start=0,
    tracks=(),
    muxer=None,
    options=None,
    **settings,
):
    """`times` are in seconds. Each of `tracks` holds the arguments of `add_audio`."""
    images = list(images)
    clock = 1 / Fraction(fps) if times is None else Fraction(1, 6000)
    times = np.arange(len(images)) / float(fps) if times is None else times
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, fps, QUICK.get(codec, {}) | (options or {}))
        stream.height, stream.width = images[0].shape[:2]
        stream.codec_context.time_base = clock
        for name, value in ({"pix_fmt": "yuv420p", "thread_count": 1} | settings).items():
            setattr(stream.codec_context, name, value)
        soundtracks = [add_audio(container, start=start, **track) for track in tracks]
        packets = []
        for image, time in zip(images, times, strict=True):
            format = (
                "rgb48le" if image.dtype == np.uint16 else f"rgb{('24', 'a')[image.shape[2] - 3]}"
            )
            frame = av.VideoFrame.from_ndarray(image, format)
            frame = frame.reformat(format=stream.pix_fmt, threads=1)
            frame.time_base = clock
            frame.pts = round((start + time) / clock)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        for soundtrack in soundtracks:
            packets += soundtrack()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def whole_audio(pieces):
    return np.concatenate(list(pieces), 1)


def likeness(audio, reference):
    return np.corrcoef(audio.ravel(), reference.ravel())[0, 1]


def best_match(audio, reference, at, reach):
    """How many samples from `at` that `audio` lies in `reference`, and the relative error there."""
    padded = np.pad(reference, reach + len(audio))
    around = padded[at + len(audio) :][: len(audio) + 2 * reach]
    errors = np.linalg.norm(
        np.lib.stride_tricks.sliding_window_view(around, len(audio)) - audio, axis=1
    )
    return errors.argmin() - reach, errors.min() / np.linalg.norm(audio)

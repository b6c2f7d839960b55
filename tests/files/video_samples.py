import io
from fractions import Fraction

import numpy as np
import pytest
from file_samples import is_smoothed, ramp

av = pytest.importorskip("av")

HEIGHT, WIDTH, TIMES = 48, 64, [0, 40, 80, 200, 240, 300, 700]  # milliseconds
STEADY = list(range(0, 280, 40))


def planes_of(frame):
    dtype = "<u2" if frame.format.components[0].bits > 8 else "u1"
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes]


def clean_plane(shape, bits=8):
    return ramp(*shape) * (2**bits - 1)


def filtered(frame, name, arguments):
    graph = av.filter.Graph()
    source = graph.add_buffer(
        None, frame.width, frame.height, frame.format, None, Fraction(1, 1000)
    )
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


def make(
    name,
    codec="libx264",
    format="yuv420p",
    times=STEADY,
    size=(WIDTH, HEIGHT),
    audio=None,
    subtitles=False,
    options=None,
    prepare=lambda file, stream: None,
    muxing=None,
    layout="mono",
    fields=None,
    seconds=0.3,
):
    """A still ramp with noise of 3% of the range."""
    random = np.random.default_rng(0)
    options = options or ({"qp": "4"} if codec == "libx264" else {})
    base = Fraction(1, 25 if name.endswith((".avi", ".y4m")) else 1000)
    with av.open(name, "w", container_options=muxing or {}) as file:
        stream = file.add_stream(codec, 25, options, time_base=base)
        stream.width, stream.height = size
        stream.pix_fmt = format
        prepare(file, stream)
        sound = audio and file.add_stream(audio, 48000, layout=layout)
        if sound:
            sound.metadata["language"] = "fra"
        if subtitles:
            with av.open(io.BytesIO("1\n00:00:00,100 --> 00:00:00,250\nZoë\n".encode())) as srt:
                text = file.add_stream_from_template(srt.streams[0])
                cue = next(srt.demux())
                cue.stream = text
                file.mux(cue)
        for time in times:
            frame = av.VideoFrame(*size, {"bgr0": "gbrp", "yuyv422": "yuv422p"}.get(format, format))
            bits = frame.format.components[0].bits
            for plane in planes_of(frame):
                plane[...] = random.normal(clean_plane(plane.shape, bits), 0.03 * 2**bits).round()
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(filtered(frame, "setfield", fields) if fields else frame))
        file.mux(stream.encode())
        if sound:
            tone = np.sin(np.arange(48000 * seconds, dtype=np.float32) ** 1.1 / 9)[None]
            samples = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            samples.rate, samples.pts = 48000, 0
            file.mux(sound.encode(samples) + sound.encode())
    return name


def frames_of(name):
    with av.open(name) as file:
        return list(file.decode(video=0))


def packets_of(name, **kind):
    with av.open(name) as file:
        return [(float(p.pts * p.time_base), bytes(p)) for p in file.demux(**kind) if p.size]


def assert_denoised(source, target, planar=None):
    before, after = frames_of(source), frames_of(target)
    assert len(after) == len(before)
    for old, new in zip(before, after, strict=True):
        old, new = old.reformat(format=planar), new.reformat(format=planar)
        assert new.format.name == old.format.name
        for noisy, result in list(zip(planes_of(old), planes_of(new), strict=True))[:3]:
            assert is_smoothed(
                result, noisy, clean_plane(noisy.shape, old.format.components[0].bits)
            )


def times_of(name):
    return [frame.time for frame in frames_of(name)]


def sound_of(name):
    return b"".join(data for _, data in packets_of(name, audio=0))


def remux(source, target, change):
    with av.open(source) as old, av.open(target, "w") as new:
        streams = [new.add_stream_from_template(one, True) for one in old.streams]
        for packet in old.demux():
            if packet.size and (packet := change(packet)) is not None:
                packet.stream = streams[packet.stream.index]
                new.mux(packet)
    return target

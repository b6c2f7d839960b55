"""Sound, covers, times and tags, as cameras and broadcasts store them."""

import io
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from video_samples import (
    STEADY,
    TIMES,
    av,
    filtered,
    frames_of,
    make,
    packets_of,
    remux,
    sound_of,
    times_of,
)

pytestmark = pytest.mark.usefixtures("no_denoising")


def test_a_camcorders_sound_stays_playable(denoise):
    make("in.mts", audio="pcm_bluray", layout="stereo", muxing={"mpegts_m2ts_mode": "1"})
    denoise("in.mts", "out.mts")
    assert sound_of("out.mts") == sound_of("in.mts") != b""


@pytest.mark.parametrize("kind", [{"audio": "flac"}, {"audio": "pcm_s16le"}, {"subtitles": True}])
def test_mpeg_ts_refuses_what_it_would_make_unplayable(refuse, kind):
    assert "MPEG-TS cannot hold its" in refuse(make("in.mkv", **kind), "out.ts")


def test_a_sound_that_is_only_announced_is_left_out(denoise):
    remux(make("a.ts", audio="ac3"), "in.ts", lambda p: p if p.stream.type == "video" else None)
    assert "audio left out" in denoise("in.ts", "out.ts").out


def test_pcm_with_no_layout_goes_into_mp4(denoise):
    denoise(make("in.avi", audio="pcm_s16le", layout="stereo"), "out.mp4")
    assert sound_of("out.mp4") == sound_of("in.avi")


@pytest.mark.parametrize("audio", ["ac3", "libmp3lame"])
def test_avi_keeps_picture_and_sound_in_step(denoise, audio):
    source = make("in.avi", audio=audio, options={"qp": "4", "x264-params": "b-adapt=0"})
    denoise(source, "out.avi")
    assert np.diff(times_of("out.avi")) == pytest.approx(np.diff(STEADY) / 1000)
    header = Path("out.avi").read_bytes()
    (sample_size,) = struct.unpack_from("<I", header, header.index(b"auds") + 44)
    assert sample_size == 0  # so that each chunk counts as one frame of sound
    assert sound_of("out.avi") == sound_of(source)


def test_sound_whose_times_stumble_is_copied(denoise):
    def stumble(packet):
        if packet.stream.type == "audio":
            packet.pts = packet.dts = packet.dts // 50 * 50 + 50
        return packet

    denoise(remux(make("a.mkv", audio="ac3"), "in.mkv", stumble), "out.mp4")
    assert sound_of("out.mp4") == sound_of("in.mkv")


@pytest.mark.parametrize(("suffix", "start"), [("mp4", 3600), ("mkv", 3600), ("mp4", 95_430)])
def test_a_broadcasts_clock_leaves_no_pause(denoise, suffix, start):
    """The clock wraps at 95,444 seconds, and FFmpeg gives negative times shortly before."""

    def lead(name):
        return times_of(name)[0] - packets_of(name, audio=0)[0][0]

    make("in.ts", audio="ac3", muxing={"output_ts_offset": str(start)})
    denoise("in.ts", f"out.{suffix}")
    assert abs(times_of("in.ts")[0]) > 10 and 0 <= times_of(f"out.{suffix}")[0] < 0.1
    assert lead(f"out.{suffix}") == pytest.approx(lead("in.ts"), abs=0.002)


@pytest.mark.parametrize(("codec", "unit"), [("libx264", b"\x06"), ("libx265", b"\x4e\x01")])
def test_closed_captions_are_kept(denoise, codec, unit):
    def with_caption(old):
        message = unit + b"\x04\x0e\xb5\x00\x31GA94\x03\x41\xff\xfcHi\xff\x80"
        new = av.Packet(len(message).to_bytes(4) + message + bytes(old))
        new.pts, new.dts, new.time_base, new.stream = old.pts, old.dts, old.time_base, old.stream
        new.is_keyframe = old.is_keyframe
        return new

    remux(make("a.mkv", codec, options={"x265-params": "log-level=none"}), "in.mkv", with_caption)
    denoise("in.mkv", "out.mp4")
    assert {bytes(frame.side_data["A53_CC"]) for frame in frames_of("out.mp4")} == {b"\xfcHi"}
    assert "closed captions left out" in denoise("in.mkv", "out.webm").out


def test_y4m_keeps_the_pace_of_a_variable_rate(denoise):
    make("in.mp4", times=[0, 40, 80, 200, 240, 280, 400])
    denoise("in.mp4", "out.y4m")
    before, after = ([one.to_ndarray() for one in frames_of(n)] for n in ("in.mp4", "out.y4m"))
    np.testing.assert_array_equal(after, [before[i] for i in (0, 1, 2, 2, 2, 3, 4, 5, 5, 5, 6)])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_the_cover_is_kept(denoise, suffix):
    Image.new("RGB", (20, 30), "red").save(picture := io.BytesIO(), "JPEG")
    picture = picture.getvalue()
    make("in.mkv", prepare=lambda file, _: file.add_attachment("cover.jpg", "image/jpeg", picture))
    assert "cover picture copied" in denoise("in.mkv", f"a.{suffix}").out
    denoise(f"a.{suffix}", "b.mkv")
    with av.open("b.mkv") as file:
        cover = file.streams.video[1]
        assert av.stream.Disposition.attached_pic in cover.disposition
        assert bytes(next(file.demux(cover))) == picture
    assert "cover picture left out" in denoise("in.mkv", "out.mov").out


@pytest.mark.parametrize(("place", "name"), [("center", b"420jpeg"), ("topleft", b"420paldv")])
def test_the_place_of_the_chroma_is_kept(denoise, place, name):
    make("in.mp4", options={"chroma_sample_location": place})
    denoise("in.mp4", "a.y4m")
    denoise("a.y4m", "b.mp4")
    denoise("b.mp4", "c.y4m")
    assert re.search(rb" C(\w+)", Path("c.y4m").read_bytes())[1] == name


def test_dv_keeps_its_bottom_field_first(denoise):
    make("in.avi", "dvvideo", size=(720, 576), times=TIMES[:1])
    denoise("in.avi", "out.y4m")
    denoise("in.avi", "out.mkv")
    assert b" Ib " in Path("out.y4m").read_bytes()[:80]
    with av.open("out.mkv") as file:
        assert file.streams.video[0].field_order in (3, 5)


def test_ffv1_keeps_the_shape_of_its_pixels(denoise):
    path = Path(make("in.y4m", "rawvideo"))
    path.write_bytes(path.read_bytes().replace(b" A0:0", b" A128:117", 1))
    assert "left out" not in denoise("in.y4m", "out.mkv").out
    assert "pixel aspect ratio left out" in denoise("out.mkv", "out.webm").out
    assert (
        filtered(frames_of("out.mkv")[0], "scale", "w=round(117*sar):h=ih:eval=frame").width == 128
    )


def test_grey_keeps_its_contrast(denoise):
    denoise(make("in.avi", "rawvideo", "gray"), "out.mp4")
    before, after = (
        frames_of(name)[0].to_ndarray(format="rgb24") for name in ("in.avi", "out.mp4")
    )
    assert after.std() == pytest.approx(before.std(), rel=0.03)


def test_lost_tags_are_named(denoise):
    def prepare(file, stream):
        stream.color_trc = 16

    make("in.mp4", size=(64, 96), options={"x264-params": "tff=1"}, prepare=prepare)
    assert "colour tags left out" in denoise("in.mp4", "out.y4m").out
    assert "interlacing left out" in denoise("in.mp4", "out.webm").out


@pytest.mark.parametrize("is_terminal", [False, True])
def test_standard_input_must_be_y4m(refuse, monkeypatch, is_terminal):
    source = make("in.y4m", "rawvideo") if is_terminal else make("in.mp4")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(source).read_bytes())))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: is_terminal)
    assert "'-' takes y4m" in refuse("-", "out.mp4")


def test_the_bar_shows_while_the_lines_go_to_a_file(run, monkeypatch):
    make("in.mp4")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = run("denoise", "in.mp4", "-o", "out.mp4")
    assert "denoising" in result.err and "out.mp4" not in result.err
    assert result.out.startswith("in.mp4 -> out.mp4") and result.out.count("\n") == 1

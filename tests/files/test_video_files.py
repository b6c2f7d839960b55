import io
import os
import struct
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from video_samples import TIMES, assert_denoised, av, frames_of, make, packets_of, planes_of

MASTERING = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"


@pytest.mark.parametrize(
    ("suffix", "codec", "format", "written"),
    [
        ("mp4", "libx264", "yuv420p", "H.264"),
        ("mp4", "libx264", "yuvj420p", "H.264"),
        ("mov", "libx264", "yuv422p10le", "H.264"),
        ("mov", "prores_ks", "yuv422p10le", "ProRes"),
        ("mts", "libx264", "yuv420p", "H.264"),
        ("avi", "libx264", "yuv420p", "H.264"),
        ("mkv", "ffv1", "yuv444p16le", "FFV1"),
        ("mkv", "ffv1", "gray", "FFV1"),
        ("mkv", "ffv1", "gbrp12le", "FFV1"),
        ("y4m", "rawvideo", "yuv420p", "y4m"),
    ],
)
def test_codec_and_pixel_format_are_kept(denoise, suffix, codec, format, written):
    source = make(f"in.{suffix}", codec, format)
    line = denoise(source, f"out.{suffix}").out
    assert f"7 frames, written as {written}" in line
    assert_denoised(source, f"out.{suffix}")


@pytest.mark.parametrize(
    ("codec", "format", "planar"), [("ffv1", "bgr0", "gbrp"), ("rawvideo", "yuyv422", "yuv422p")]
)
def test_packed_pixels(denoise, codec, format, planar):
    denoise(make("in.avi", codec, format), "out.mkv")
    assert_denoised("in.avi", "out.mkv", planar)


@pytest.mark.parametrize("format", ["yuva420p", "yuv444p10le", "yuv411p", "yuv422p16le"])
def test_colour_costs_nothing_when_nothing_is_removed(denoise, format):
    denoise(make("in.mkv", "ffv1", format, size=(45, 35)), "out.mkv", "--grain", 1)
    for old, new in zip(frames_of("in.mkv"), frames_of("out.mkv"), strict=True):
        for before, after in zip(planes_of(old), planes_of(new), strict=True):
            np.testing.assert_array_equal(after, before)


def test_no_strength_passes_the_frames_by_the_denoiser(denoise, monkeypatch):
    monkeypatch.setattr("patchpca.stacks.denoise_frames", None)
    denoise(make("in.mkv", "ffv1", "yuv420p"), "out.mkv", "--strength", 0)
    for old, new in zip(frames_of("in.mkv"), frames_of("out.mkv"), strict=True):
        np.testing.assert_array_equal(new.to_ndarray(), old.to_ndarray())


def test_damage_to_the_last_frame_is_not_passed_over(refuse):
    data = bytearray((source := Path(make("in.mp4", "libx264", "yuv420p"))).read_bytes())
    start = data.index(packets_of("in.mp4", video=0)[-1][1])
    data[start : start + 4] = b"\x7f" * 4  # the length of its first part
    source.write_bytes(data)
    assert "damaged" in refuse("in.mp4", "out.mp4")


def test_alpha_is_copied(denoise, refuse):
    assert "alpha copied" in denoise(make("in.mkv", "ffv1", "yuva420p"), "out.mkv").out
    assert_denoised("in.mkv", "out.mkv")
    for old, new in zip(frames_of("in.mkv"), frames_of("out.mkv"), strict=True):
        np.testing.assert_array_equal(planes_of(new)[3], planes_of(old)[3])
    assert "MP4 cannot hold 64×48 yuva420p" in refuse("in.mkv", "out.mp4")


@pytest.mark.parametrize(("suffix", "size"), [("webm", (64, 48)), ("mp4", (63, 47))])
def test_vp9_serves_where_h264_cannot(denoise, suffix, size):
    assert "VP9" in denoise(make("in.mkv", "ffv1", size=size), f"out.{suffix}").out
    assert_denoised("in.mkv", f"out.{suffix}")


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_sound_times_and_tags_are_kept(denoise, suffix):
    def prepare(file, stream):
        file.metadata["title"] = "Été"
        chapter = {"id": 1, "start": 0, "end": 300, "time_base": Fraction(1, 1000)}
        file.set_chapters([chapter | {"metadata": {"title": "One"}}])
        stream.set_display_rotation(90, hflip=True)
        stream.sample_aspect_ratio = Fraction(4, 3)
        stream.colorspace, stream.color_primaries, stream.color_trc, stream.color_range = (
            9,
            9,
            18,
            1,
        )

    source = make(
        f"in.{suffix}", times=TIMES, audio="aac", subtitles=suffix == "mkv", prepare=prepare
    )
    target = f"out.{suffix}"
    line = denoise(source, target).out
    assert "audio copied" in line and "left out" not in line

    def facts(name):
        frames = frames_of(name)
        first = frames[0]
        with av.open(name) as file:
            return (
                [frame.time for frame in frames],
                (first.colorspace, first.color_primaries, first.color_trc, first.color_range),
                bytes(first.side_data["DISPLAYMATRIX"]),
                file.streams.video[0].sample_aspect_ratio,
                [(one.type, one.language, one.disposition) for one in file.streams],
                [chapter["metadata"]["title"] for chapter in file.chapters()],
                file.metadata["title"],
                packets_of(name, audio=0),
            )

    assert facts(target) == facts(source)
    assert np.diff(facts(target)[0]) == pytest.approx(np.diff(TIMES) / 1000)
    if suffix == "mkv":
        assert [text for _, text in packets_of(target, subtitles=0)] == ["Zoë".encode()]
        assert packets_of(target, subtitles=0) == packets_of(source, subtitles=0)


def test_hdr_light_levels_are_kept(denoise):
    options = {"x265-params": f"log-level=none:qp=4:{MASTERING}:max-cll=1000,400"}
    assert (
        "H.265" in denoise(make("in.mp4", "libx265", "yuv420p10le", options=options), "o.mp4").out
    )
    assert_denoised("in.mp4", "o.mp4")
    old, new = frames_of("in.mp4")[0].side_data, frames_of("o.mp4")[0].side_data
    assert bytes(new["MASTERING_DISPLAY_METADATA"]) == bytes(old["MASTERING_DISPLAY_METADATA"])
    assert struct.unpack("2I", new["CONTENT_LIGHT_LEVEL"]) == (1000, 400)


@pytest.mark.parametrize("order", ["tff", "bff"])
def test_interlaced_video_stays_interlaced(denoise, order):
    options = {"qp": "4", "x264-params": f"{order}=1"}
    source = make("in.mts", size=(64, 96), options=options, fields=order)
    denoise(source, "fields.y4m")
    assert f" I{order[0]} ".encode() in Path("fields.y4m").read_bytes()[:80]
    assert "interlaced" in denoise(source, "out.mts").out
    assert_denoised(source, "out.mts")
    denoise("out.mts", "again.y4m")
    assert f" I{order[0]} ".encode() in Path("again.y4m").read_bytes()[:80]


def test_streams_are_never_lost_in_silence(denoise, refuse):
    make("in.mkv", audio="aac", subtitles=True)
    assert "MP4 cannot hold its srt subtitles; write a .mkv" in refuse("in.mkv", "out.mp4")
    assert "audio and subtitles left out" in denoise("in.mkv", "out.y4m").out
    Path("in.mkv").rename("in.y4m")
    link = os.symlink if os.name == "posix" else os.link  # on Windows, symbolic ones need rights
    link("in.y4m", "link.y4m")
    assert "would lose its audio" in refuse("in.y4m", "link.y4m", "--overwrite")


@pytest.mark.parametrize(
    ("name", "codec", "muxing"),
    [
        ("in.mp4", "libx264", {}),
        ("in.mp4", "libx264", {"movflags": "faststart"}),
        ("in.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("in.mkv", "ffv1", {}),
        ("in.mkv", "ffv1", {"live": "1"}),
        ("in.avi", "ffv1", {}),
        ("in.mts", "libx264", {}),
        ("in.y4m", "rawvideo", {}),
    ],
)
def test_a_truncated_video_is_refused(denoise, refuse, name, codec, muxing):
    whole = Path(make(name, codec, muxing=muxing)).read_bytes()
    denoise(name, name, "--overwrite")
    for length in (0, 30, len(whole) // 2 + 1, len(whole) * 9 // 10 + 1):
        Path(name).write_bytes(whole[:length])
        assert "truncated" in refuse(name, name, "--overwrite")


def test_a_failure_midway_keeps_the_input(refuse, monkeypatch):
    def failing(frames, **options):
        yield next(iter(frames))
        raise MemoryError

    monkeypatch.setattr("patchpca.stacks.denoise_frames", failing)
    assert "not enough memory" in refuse(make("in.mp4", audio="aac"), "in.mp4", "--overwrite")


def test_pipes_carry_y4m(denoise, run, monkeypatch):
    source = make("in.y4m", "rawvideo", "yuv420p10le", muxing={"strict": "-1"})
    stream = Path(source).read_bytes().replace(b" A0:0", b" A4:3", 1)
    Path(source).write_bytes(stream)
    denoise(source, "out.y4m")
    assert_denoised(source, "out.y4m")
    piped = io.TextIOWrapper(io.BytesIO())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream)))
        patch.setattr(sys, "stdout", piped)
        result = run("denoise", "-", "-o", "-")
    assert result.code == 0 and "7 frames" in result.err
    assert piped.buffer.getvalue() == Path("out.y4m").read_bytes()
    assert piped.buffer.getvalue().split(b"\n")[0] == stream.split(b"\n")[0]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream[:-9])))
    result = run("denoise", "-", "-o", "cut.mkv")
    assert result.code == 1 and "truncated" in result.err and not Path("cut.mkv").exists()


def test_frames_are_not_hoarded(denoise, monkeypatch):
    from patchpca.files.video import planes

    ahead, planar, store = [0], planes.planar, planes._put_chroma
    monkeypatch.setattr(planes, "planar", lambda f: ahead.append(ahead[-1] + 1) or planar(f))
    monkeypatch.setattr(
        planes, "_put_chroma", lambda *a, **k: ahead.append(ahead[-1] - 1) or store(*a, **k)
    )
    denoise(make("in.mp4", times=range(0, 4000, 40), size=(32, 32)), "out.mp4", "--sigma", 7)
    assert len(ahead) > 200 and max(ahead) <= 32


def test_videos_are_denoised_only_when_named(denoise, refuse):
    Path("in").mkdir()
    sources = [make("in/a.mp4"), make("in/b.MKV", "ffv1")]
    assert "videos have to be named" in refuse("in", "out")
    Image.new("L", (9, 9)).save("in/c.png")
    assert "only if you name it" in denoise("in", "pictures").out
    Path(sources[0]).chmod(0o600)
    denoise(sources[0], "out", sources[1], "--compare", "sheet.png")
    assert_denoised("in/b.MKV", "out/b.MKV")
    assert os.name != "posix" or Path("out/a.mp4").stat().st_mode & 0o777 == 0o600
    assert np.asarray(Image.open("sheet.png")).std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.mp4", "out.png"], "must end in one of .avi"),
        (["in.png", "out.mp4"], "names a video"),
        (["in.png", "-"], "must each be one video"),
        (["in.mp4", "out.mp4", "--along", "Z"], "--along Z is for arrays"),
        (["in.mp4", "out.mp4", "--model", "rgb"], "not for videos"),
        (["in.mp4", "out.mp4", "--max-megapixels", 0.001], "over the limit"),
    ],
)
def test_mistakes_are_named(refuse, arguments, message):
    make("in.mp4")
    Image.new("L", (9, 9)).save("in.png")
    assert message in refuse(*arguments)


def test_the_missing_extra_is_named(refuse, monkeypatch):
    make("in.mp4")
    for name in ("transcoding", "encoders"):
        monkeypatch.delitem(sys.modules, f"patchpca.files.video.{name}", raising=False)
        monkeypatch.delattr(f"patchpca.files.video.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'patchpca[video]'" in refuse("in.mp4", "out.mp4")

"""Whatever a video holds is either in its output, or is named and bars replacing the input."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from video_samples import av, frames_of, make, packets_of, remux, sound_of, times_of

pytestmark = pytest.mark.usefixtures("no_denoising")

VIDEO_ENTRY = "moov/trak/mdia/minf/stbl/stsd/"
XMP_ID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")


def box(kind, body):
    return (8 + len(body)).to_bytes(4) + kind + body


def edit_box(name, path, change):
    """Give every box at `path` the body that `change` returns. The frames lie before them."""

    def edited(data, kinds):
        result = b""
        while data:
            size, kind = struct.unpack_from(">I4s", data)
            body, data = data[8:size], data[size:]
            if kind == kinds[0].encode():
                skip = 8 * (kind == b"stsd")
                body = body[:skip] + edited(body[skip:], kinds[1:]) if kinds[1:] else change(body)
            result += box(kind, body)
        return result

    Path(name).write_bytes(edited(Path(name).read_bytes(), path.split("/")))
    return name


def append(name, data):
    Path(name).write_bytes(Path(name).read_bytes() + data)
    return name


def with_edits(name, edits, rate=1):
    """`edits` are the start and the length in milliseconds of each part that is shown."""

    def change(track):
        (scale,) = struct.unpack_from(">I", track, track.index(b"mdhd") + 16)
        rows = [struct.pack(">2I2H", n, start * scale // 1000, rate, 0) for start, n in edits]
        start = track.index(b"edts") - 4
        edit_list = box(b"edts", box(b"elst", len(rows).to_bytes(8) + b"".join(rows)))
        return track[:start] + edit_list + track[start + int.from_bytes(track[start:][:4]) :]

    return edit_box(name, "moov/trak", change)


def long_clip(name, **options):
    coding = {"qp": "4", "bf": "0", "g": "10"}
    return make(name, times=range(0, 3000, 40), audio="aac", seconds=3, options=coding, **options)


def heard_seconds(name):
    """Of all the sound that is stored, whether or not it is marked as hidden."""
    return len(packets_of(name, audio=0)) * 1024 / 48000


def assert_named_and_safe(denoise, refuse, source, name):
    line = denoise(source, f"out{Path(source).suffix}").out
    assert name in line and "left out" in line
    assert name in refuse(source, source, "--overwrite")


@pytest.mark.parametrize("suffix", ["mov", "mkv", "ts"])
@pytest.mark.parametrize("edits", [[(0, 1000), (2000, 1000)], [(920, 2000)]])
def test_sound_that_was_cut_out_stays_out(denoise, refuse, suffix, edits):
    source = with_edits(long_clip("in.mov"), edits)
    assert "trimmed off left out" in denoise(source, f"out.{suffix}").out
    times = times_of(f"out.{suffix}")
    assert len(times) == 50 and heard_seconds(f"out.{suffix}") == pytest.approx(2, abs=0.08)
    assert times[0] == pytest.approx(packets_of(f"out.{suffix}", audio=0)[0][0], abs=0.06)
    assert "trimmed off" in refuse(source, source, "--overwrite")


def test_a_change_of_speed_is_named(denoise, refuse):
    source = with_edits(make("in.mov", options={"bf": "0"}), [(0, 280)], rate=2)
    assert_named_and_safe(denoise, refuse, source, "changes of speed")


@pytest.mark.parametrize("audio", ["mp2", "ac3", "pcm_s16le"])
def test_avi_keeps_the_delay_of_the_sound(denoise, audio):
    def delay(packet):
        if packet.stream.type == "audio":
            packet.pts = packet.dts = packet.dts + 200
        return packet

    def lag(name):
        return packets_of(name, audio=0)[0][0] - packets_of(name, video=0)[0][0]

    source = remux(make("a.mkv", "ffv1", audio=audio), "in.mkv", delay)
    denoise(source, "out.avi")
    denoise("out.avi", "again.avi")
    assert lag("again.avi") == lag("out.avi") == pytest.approx(lag(source), abs=0.017)
    assert lag(source) > 0.15 and sound_of("out.avi") == sound_of(source)


@pytest.mark.parametrize(
    ("codec", "format", "entry"),
    [
        ("libx264", "yuv420p", "avc1"),
        ("libx265", "yuv420p", "hev1"),
        ("prores", "yuv422p10le", "apcn"),
    ],
)
def test_a_crop_is_kept_or_carried_out(denoise, codec, format, entry):
    crop = box(b"clap", struct.pack(">8i", 48, 1, 32, 1, 4, 1, -2, 1))
    options = {"x265-params": "log-level=none"}
    source = make("in.mov", codec, format, options=options)
    edit_box(source, VIDEO_ENTRY + entry, lambda body: body[:78] + crop + body[78:])
    pictures = np.array([frame.to_ndarray(format="gray") for frame in frames_of(source)], int)
    assert "left out" not in denoise(source, "a.mkv").out + denoise("a.mkv", "b.mov").out
    assert crop in Path("b.mov").read_bytes()
    assert "pixels outside the crop left out" in denoise("a.mkv", "c.y4m").out
    for name, wanted in (("b.mov", pictures), ("c.y4m", pictures[:, 6:38, 12:60])):
        found = [frame.to_ndarray(format="gray") for frame in frames_of(name)]
        assert np.abs(found - wanted).mean() < 5


def test_a_phones_own_tags_and_data_are_copied(denoise):
    keys = box(b"keys", (1).to_bytes(8) + box(b"mdta", b"com.maker.layers"))
    values = box(b"ilst", box((1).to_bytes(4), box(b"data", struct.pack(">3I", 67, 0, 4))))
    meta = box(b"meta", box(b"hdlr", bytes(8) + b"mdta" + bytes(13)) + keys + values)
    note, xmp, slow = box(b"smta", b"note"), box(b"uuid", XMP_ID + b"<x/>"), box(b"sefd", b"SEFT")
    edit_box(make("in.mp4", audio="aac"), "moov/udta", lambda body: body + note)
    append(edit_box("in.mp4", "moov", lambda body: body + meta), xmp + slow)
    line = denoise("in.mp4", "out.mkv").out
    assert all(name in line for name in ("slow-motion data", "'smta'", "'com.maker.layers'"))
    assert "left out" not in denoise("in.mp4", "in.mp4", "--overwrite").out
    written = Path("in.mp4").read_bytes()
    assert note in written and meta in written and written.endswith(xmp + slow)
    assert len(frames_of("in.mp4")) == 7


@pytest.mark.parametrize(
    "path", ["", "moov", "moov/trak", "moov/trak/mdia/minf", VIDEO_ENTRY + "avc1"]
)
def test_an_unknown_box_is_named_wherever_it_lies(denoise, refuse, path):
    source, unknown = make("in.mp4"), box(b"wxyz", b"precious")
    edit_box(source, path, lambda body: body + unknown) if path else append(source, unknown)
    assert_named_and_safe(denoise, refuse, source, "metadata 'wxyz'")


def replace_bytes(name, old, new):
    data = Path(name).read_bytes()
    assert old in data
    Path(name).write_bytes(data.replace(old, new))
    return name


def test_unknown_parts_of_other_containers_are_named(denoise, refuse):
    # FlagLacing, which is 0, becomes an element that no one knows.
    matroska = replace_bytes(make("in.mkv"), b"\x9c\x81\x00", b"\xf3\x81\x07")
    assert_named_and_safe(denoise, refuse, matroska, "'0xf3'")
    avi = append(make("in.avi"), b"ncdt\4\0\0\0Niko")
    assert_named_and_safe(denoise, refuse, avi, "'ncdt'")
    broadcast = make("in.ts", prepare=lambda file, _: file.metadata.update(service_name="Arte"))
    assert_named_and_safe(denoise, refuse, broadcast, "channel's name")
    assert "after its end" in refuse(append(make("in.mov"), b"\xff" * 40), "in.mov", "--overwrite")


def test_a_refusal_comes_before_the_work(refuse, monkeypatch):
    monkeypatch.setattr("patchpca.stacks.denoise_frames", None)
    assert "'wxyz'" in refuse(append(make("in.mp4"), box(b"wxyz", b"1")), "in.mp4", "--overwrite")


def test_a_tag_that_a_container_has_no_place_for_is_named(denoise):
    def prepare(file, stream):
        file.metadata["camera"], file.metadata["title"] = "Model 7", "Été"
        stream.metadata["title"] = "Wide angle"

    line = denoise(make("in.mkv", prepare=prepare), "out.mp4").out
    assert "metadata 'camera' left out" in line
    assert "left out" not in denoise("out.mp4", "out.mp4", "--overwrite").out


def test_an_avi_keeps_its_capture_date_and_camera(denoise):
    make("in.avi", prepare=lambda file, _: file.metadata.update(IPRD="Model 7"))
    maker = re.search(rb"Lavf[0-9.]+", Path("in.avi").read_bytes())[0].replace(b"Lavf", b"Cam ")
    replace_bytes("in.avi", maker.replace(b"Cam ", b"Lavf"), maker)
    padding = b"JUNK" + (1016).to_bytes(4, "little")
    date = b"IDIT\x1a\0\0\0Wed Aug 17 11:42:43 2005\n\0"
    replace_bytes("in.avi", padding + bytes(34), date + b"JUNK" + (982).to_bytes(4, "little"))
    assert "capture date" in denoise("in.avi", "out.ts").out
    denoise("in.avi", "in.avi", "--overwrite")
    with av.open("in.avi") as file:
        assert file.metadata["creation_time"] == "2005-08-17 11:42:43"
        assert {"Model 7", maker.decode()} < set(file.metadata.values())


@pytest.mark.parametrize(
    ("suffix", "part", "name"),
    [
        ("avi", b"JUNK\xd0\7\0\0" + b"Camera 7" * 250, "'JUNK'"),
        ("avi", b"IDIT\x14\0\0\0" + b"17.08.2005 11:42:43\0", "capture date"),
        ("mp4", box(b"free", b"$GPRMC,114243"), "'free'"),
        ("mov", box(b"skip", b"settings"), "'skip'"),
    ],
    ids=["JUNK", "IDIT", "free", "skip"],
)
def test_notes_that_ffmpeg_passes_over_are_copied_or_named(denoise, suffix, part, name):
    source = append(make(f"in.{suffix}"), part)
    assert f"{name} left out" in denoise(source, "out.mkv").out
    denoise(source, source, "--overwrite")
    assert Path(source).read_bytes().count(part) == 1 and len(frames_of(source)) == 7


def test_marks_that_say_nothing_do_not_bar_replacing(denoise):
    ipod = box(b"uuid", bytes.fromhex("6b6840f25f244fc5ba39a51bcf0323f3") + bytes(4))
    source = edit_box(make("in.mp4"), VIDEO_ENTRY + "avc1", lambda body: body + ipod)
    epoch = (2_082_844_800).to_bytes(4)  # 1970, which was once FFmpeg's mark for no date
    edit_box(source, "moov/mvhd", lambda body: body[:4] + epoch + body[8:])
    assert (
        "left out" not in denoise(append(source, box(b"free", b"????")), source, "--overwrite").out
    )


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        (b"ARTISU", b"ARTIST", "further titles or tags"),
        (b"\x44\x87\x83Bob", b"\x44\x85\x83Bob", "binary tags"),
        (b"\x53\x6e\x86Camera", b"\x22\xb5\x9d\x85pt-BR", "region of a language"),
    ],
)
def test_matroska_tags_that_ffmpeg_passes_over_are_named(denoise, refuse, old, new, name):
    def prepare(file, stream):
        file.metadata.update(title="Été", ARTIST="Ann", ARTISU="Bob")
        stream.metadata["title"] = "Camera"

    source = make("in.mkv", prepare=prepare)
    assert "left out" not in denoise(source, "whole.mkv").out
    assert_named_and_safe(denoise, refuse, replace_bytes(source, old, new), name)


def test_a_camcorders_data_in_the_frames_is_kept(denoise, refuse):
    message = bytes(range(1, 17)) + b"MDPM date and model"

    def with_message(old):
        unit = b"\x06\x05" + bytes([len(message)]) + message + b"\x80"
        data = bytes(old).replace(b"x264 - core", b"by a camera")
        new = av.Packet(len(unit).to_bytes(4) + unit + data)
        new.pts, new.dts, new.time_base, new.stream = old.pts, old.dts, old.time_base, old.stream
        new.is_keyframe = old.is_keyframe
        return new

    source = remux(make("a.mkv"), "in.mts", with_message)
    assert "camera data left out" in denoise(source, "out.webm").out
    assert "left out" not in denoise(source, source, "--overwrite").out
    assert all(message in map(bytes, frame.side_data[:]) for frame in frames_of(source))


def test_interlaced_ntsc_goes_into_h264(denoise):
    source = make("in.mkv", "ffv1", size=(64, 486), fields="bff", times=[0, 40])
    assert "interlacing left out, written as H.264" in denoise(source, "out.mov").out
    assert frames_of("out.mov")[0].height == 486


def test_mpeg_ts_with_error_correction(denoise):
    packets = np.fromfile(make("a.ts", audio="ac3"), np.uint8).reshape(-1, 188)
    np.pad(packets, [(0, 0), (0, 16)]).tofile("in.ts")
    assert "7 frames, audio copied" in denoise("in.ts", "out.ts").out
    assert sound_of("out.ts") == sound_of("a.ts")


@pytest.mark.parametrize(("matrix", "format"), [(8, "yuv420p"), (14, "yuv420p10le")])
def test_a_sheet_of_ycgco_or_ictcp(denoise, matrix, format):
    make("in.mp4", format=format, prepare=lambda _, stream: setattr(stream, "colorspace", matrix))
    denoise("in.mp4", "out.mp4", "--compare", "sheet.png")
    assert frames_of("out.mp4")[0].colorspace == matrix
    assert np.asarray(Image.open("sheet.png"))[24:72, 24:88].mean() == pytest.approx(108, abs=5)


@pytest.mark.parametrize("name", [b"D_WEBVTT/SUBTITLES", b"S_TEXT/WEBVTT"])
def test_web_vtt_is_copied(denoise, name):
    def prepare(file, stream):
        with av.open(io.BytesIO(b"WEBVTT\n\n00:00.100 --> 00:00.250\nHello\n")) as text:
            copy = file.add_stream_from_template(text.streams[0])
            cue = next(text.demux())
            cue.stream = copy
            file.mux(cue)

    source = replace_bytes(
        make("in.mkv", prepare=prepare), b"D_WEBVTT/SUBTITLES", name.ljust(18, b"\0")
    )
    if name.startswith(b"S"):  # there a cue is its text alone
        replace_bytes(source, b"\n\nHello", b"- Hello")
    before = packets_of(source, subtitles=0)
    assert "subtitles copied" in denoise(source, source, "--overwrite").out
    assert packets_of(source, subtitles=0) == before != []


def test_too_long_a_side_is_refused(refuse):
    Path("in.y4m").write_bytes(b"YUV4MPEG2 W32767 H2 F25:1 Cmono\nFRAME\n" + bytes(2 * 32767))
    assert "over 32,766 pixels" in refuse("in.y4m", "out.y4m")


@pytest.mark.parametrize(
    ("codec", "format", "profile"),
    [("prores_ks", "yuv422p10le", name) for name in ("proxy", "lt", "standard", "hq")]
    + [("libx264", "yuv420p", name) for name in ("baseline", "main")],
)
def test_the_profile_is_kept(denoise, codec, format, profile):
    denoise(make("in.mov", codec, format, options={"profile": profile}), "out.mov")
    with av.open("out.mov") as file:
        assert profile in file.streams.video[0].profile.lower()


def test_the_bit_rate_follows_the_input_unless_crf_is_given(denoise, refuse):
    make("in.mp4", times=range(0, 2000, 40), size=(128, 96), options={"crf": "27"})
    sizes = {}
    for crf in (None, 14, 19, 35):
        denoise("in.mp4", f"{crf}.mp4", *["--crf", crf] * bool(crf))
        sizes[crf] = Path(f"{crf}.mp4").stat().st_size
    assert sizes[35] < sizes[19] < sizes[None] < 0.8 * sizes[14]
    assert "written as H.264" in denoise(make("in.mkv", "ffv1"), "out.mkv", "--crf", 20).out
    assert "H.264 takes --crf from 0 to 51" in refuse("in.mp4", "out.mp4", "--crf", 52)
    assert "takes --crf 20" in refuse("in.mp4", "out.y4m", "--crf", 20)


@pytest.mark.parametrize(
    ("frames", "first", "count"), [("25:50", 25, 25), (":9", 0, 9), ("60:", 60, 15)]
)
def test_a_part_has_those_frames_and_their_sound(denoise, frames, first, count):
    source = long_clip("in.mp4")
    denoise(source, "part.y4m", "--frames", frames, "--compare", "sheet.png")
    pictures = [[frame.to_ndarray() for frame in frames_of(n)] for n in (source, "part.y4m")]
    np.testing.assert_array_equal(pictures[1], pictures[0][first : first + count])
    assert Path("sheet.png").exists()
    denoise(source, "part.mp4", "--frames", frames)
    assert times_of("part.mp4") == pytest.approx(np.arange(count) / 25)
    assert heard_seconds("part.mp4") == pytest.approx(count / 25, abs=0.05)
    heard = {data: time for time, data in packets_of(source, audio=0)}
    for time, data in packets_of("part.mp4", audio=0):
        assert time == pytest.approx(heard[data] - first / 25, abs=0.001)


def test_a_part_never_replaces_the_whole(denoise, refuse):
    assert "other frames" in refuse(make("in.mp4"), "in.mp4", "--frames", "2:4", "--overwrite")
    assert "ends before frame 9" in refuse("in.mp4", "out.mp4", "--frames", "9:")
    assert "left out" not in denoise("in.mp4", "out.mkv", "--frames", "0:").out
    assert "takes a range" in refuse("in.mp4", "out.mp4", "--frames", "4:2")


def test_format_converts_videos_and_leaves_pictures(denoise):
    Image.new("L", (9, 9)).save("b.png")
    denoise(make("a.avi"), "out", "b.png", "--format", "mp4")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.mp4", "b.png"]
    assert len(frames_of("out/a.mp4")) == 7

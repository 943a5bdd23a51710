"""Preparing images, through a lasting cache. tests/lifecycle/test_copies.py has the default."""

import os
import shutil
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import DEFAULT, Mock

import nrrd
import numpy as np
import pytest
import SimpleITK

from secure_fl.cli.main import main
from secure_fl.data.cases import Concerns
from secure_fl.data.formats.dicom import is_volume
from secure_fl.data.formats.files import read_scan
from secure_fl.data.layouts.walk import find_items
from secure_fl.data.prepare import case_reader, case_store, fingerprints, prepared
from secure_fl.data.prepare.cache import IN_USE_SECONDS, Cache
from secure_fl.data.prepare.resample import resize_labels, strongest
from secure_fl.data.report import check_site
from secure_fl.data.samples import IGNORED, Sample
from secure_fl.errors import DataError, InputError
from secure_fl.files.cache_claims import LASTING_SECONDS, cache_variables, sweep
from secure_fl.liveness import progress_count
from secure_fl.storage.home import site_home
from tests.data.files import (
    by_name,
    concerns,
    load,
    manifest,
    paired,
    prepare_image,
    recipe,
    save,
    scene,
    series,
    study,
)

VOLUME = (12, 16, 6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "images"


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(case_reader, "read_image", spy := Mock(wraps=case_reader.read_image))
    return spy


@pytest.fixture
def data(tmp_path):
    return paired(tmp_path / "data")


def stored(folder):
    return [path for path in folder.iterdir() if len(path.name) == 64]


def everything(data):
    origins = [o for split in (data.train, data.val, data.test) for o in split.origins]
    samples = {name: (s.image.tolist(), s.label.tolist()) for name, s in by_name(data).items()}
    masks = [(o.name, o.grid, o.slice_of, o.mask and o.mask().tolist()) for o in origins]
    return samples, masks, data.contents, data.warnings, data.caveats


def age(folder, seconds):
    for path in folder.iterdir():
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": [8, 8]},
        {"image_size": [8, 8, 4], "preprocessing": {"fit": "patches", "spacing": [1, 1, 2]}},
        {"image_size": [8, 8, 4], "preprocessing": {"bits": 16}},
    ],
)
def test_cold_warm_and_no_cache_give_the_same_and_warm_reads_nothing(
    tmp_path, monkeypatch, reads, settings
):
    data = paired(tmp_path / "data", 4, VOLUME, ".nii.gz")
    cold = everything(load(data, **settings))
    assert everything(load(data, **settings)) == cold
    assert everything(load(shutil.copytree(data, tmp_path / "moved"), **settings)) == cold
    assert reads.call_count == 4
    monkeypatch.setenv("SECURE_FL_CACHE_GB", "0")
    assert everything(load(data, **settings)) == cold
    assert reads.call_count == 8


def test_threads_share_the_work_and_change_no_result_or_message(data, monkeypatch, reads):
    save(data / "labels/c1.png", 77 * scene(1)[1])
    (data / "images/c4.png").write_bytes(b"no picture")
    monkeypatch.setenv("SECURE_FL_CACHE_GB", "0")
    alone, threads, before = concerns(data), set(), progress_count()
    reads.side_effect = lambda *_: threads.add(threading.get_ident()) or DEFAULT
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    together = concerns(data)
    assert together.problems == alone.problems != []
    assert len(threads) > 1
    assert progress_count() >= before + 6


def test_what_only_all_masks_together_show_is_found_again_when_warm(tmp_path, reads):
    data = paired(tmp_path / "data", 4)
    for number, colour in enumerate([(255, 0, 0), (0, 255, 0)]):
        save(data / f"labels/c{number}.png", scene(number)[1][..., None] * np.uint8(colour))
    (problem,) = concerns(data).problems
    assert "several colours ('#ff0000' in c0.png, '#00ff00' in c1.png)" in problem
    assert concerns(data).problems == [problem]
    assert reads.call_count == 4


@pytest.mark.parametrize("part", ["images", "labels"])
def test_a_file_changed_behind_the_same_size_and_time_is_read_again(
    tmp_path, monkeypatch, reads, part
):
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    data = paired(tmp_path / "data", 4, suffix=".bmp")
    before = everything(load(data))[0]
    monkeypatch.setattr(fingerprints, "_content", hashed := Mock(wraps=fingerprints._content))
    load(data)
    assert not hashed.called
    path = data / part / "c0.bmp"
    status = path.stat()
    save(path, scene(0)[part == "labels"][::-1].copy())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    after = everything(load(data))[0]
    assert [name for name in before if before[name] != after[name]] == ["images/c0.bmp"]
    assert reads.call_count == 5


@pytest.mark.parametrize("kind", ["nhdr", "mhd", "series"])
def test_pixels_that_change_outside_the_named_file_are_read_again(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 0)
    (images := tmp_path / "images").mkdir()
    names = [f"c{number}" + f".{kind}" * (kind != "series") for number in range(3)]

    def write(path, number):
        volume = scene(number, VOLUME)[0]
        if kind == "series":
            series(path, volume.astype(np.uint16))
        elif kind == "nhdr":
            nrrd.write(str(path), volume, {"encoding": "raw"})
        else:
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), path)

    def first():
        found = load(tmp_path / "list.csv", task="classification", image_size=list(VOLUME))
        return by_name(found)[f"images/{names[0]}"].image

    for number, name in enumerate(names):
        write(images / name, number)
    (tmp_path / "list.csv").write_text(
        "image,label\n" + "".join(f"images/{n},organ\n" for n in names)
    )
    before = first()
    write(tmp_path / names[0], 9)
    changed = "c0/IM1" if kind == "series" else "c0.raw"
    shutil.copy(tmp_path / changed, images / changed)
    assert not np.array_equal(first(), before)


@pytest.mark.parametrize(
    ("site", "settings"),
    [
        ({}, {"image_size": [8, 8]}),
        ({}, {"preprocessing": {"window": [0, 100]}}),
        ({"shift": "invert"}, {}),
        ({"label_map": {0: "organ", 1: "background"}}, {}),
        ({"ignore_values": [1]}, {}),
    ],
)
def test_a_changed_setting_never_gives_the_earlier_images(data, monkeypatch, site, settings):
    before = everything(load(data))
    after = everything(load(data, site, **settings))
    monkeypatch.setenv("SECURE_FL_CACHE_GB", "0")
    assert before != after == everything(load(data, site, **settings))


def test_other_code_does_not_use_this_codes_images(data, monkeypatch, reads):
    load(data)
    monkeypatch.setattr(fingerprints, "_code", lambda: "another release")
    load(data)
    assert reads.call_count == 12


def test_a_file_that_changes_while_it_is_read_is_not_kept_under_its_earlier_hash(data, reads):
    path, replaced = data / "images/c0.png", []
    original = path.read_bytes()

    def replace_once(*_):
        replaced.append(replaced or save(path, scene(9)[0]))
        return DEFAULT

    reads.side_effect = replace_once
    load(data)
    path.write_bytes(original)
    assert np.array_equal(np.rint(255 * by_name(load(data))["images/c0.png"].image[0]), scene(0)[0])


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0), "cut"])
def test_the_cache_may_be_deleted_or_damaged_during_a_study_or_between_two(data, folder, damage):
    loaded = load(data)
    expected = everything(loaded)
    for path in stored(folder):
        os.truncate(path, path.stat().st_size - 1) if damage == "cut" else damage(path)
    assert everything(loaded) == everything(load(data)) == expected


def test_an_image_that_is_both_uncached_and_changed_stops_the_study(data, folder):
    loaded = load(data)
    shutil.rmtree(folder)
    save(data / "images/c0.png", scene(9)[0])
    with pytest.raises(
        DataError, match=r"c0\.png: is missing or damaged in the cache, and has changed"
    ):
        everything(loaded)


def test_clear_deletes_the_images_and_nothing_else_and_a_running_study_adds_none(
    data, folder, capsys
):
    loaded = load(data)
    (folder / "notes.txt").touch()
    assert main(["clear", "--cache"]) == 0
    assert f"kB of prepared images from {folder}" in capsys.readouterr().out
    everything(loaded)
    assert not stored(folder)
    assert (folder / "notes.txt").exists()


def test_the_cache_is_private_and_one_that_cannot_be_is_not_used(data, folder, monkeypatch):
    folder.mkdir(mode=0o777, parents=True)
    expected = everything(load(data))
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *stored(folder)])
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    loaded = load(data)
    assert "belongs to another user), so 6 image(s) are prepared again" in loaded.warnings[-1]
    assert everything(loaded)[:3] == expected[:3]
    assert loaded.caveats == expected[4]


def test_a_full_cache_keeps_what_is_in_use_and_drops_what_is_not(data, folder, monkeypatch, reads):
    load(data)
    limit = int(0.7 * sum(path.stat().st_size for path in stored(folder)))
    monkeypatch.setenv("SECURE_FL_CACHE_GB", str(limit / 1e9))
    for _ in range(2):
        assert "is full, so 2 image(s)" in load(data).warnings[-1]
        assert sum(path.stat().st_size for path in stored(folder)) <= limit
    assert reads.call_count == 6 + 2 + 2
    age(folder, 2 * IN_USE_SECONDS)
    other = paired(data.with_name("other"), 3, first=6)
    assert not any("cache" in text for text in load(other).warnings)


def test_unused_images_and_the_drafts_of_a_killed_process_expire(data, folder):
    load(data)
    (draft := folder / f"{'0' * 64}x_1.partial").touch()
    sweep()
    assert len(stored(folder)) == 6
    assert not draft.exists()
    age(folder, LASTING_SECONDS + 1)
    sweep()
    assert not stored(folder)


def mentions(folder, name):
    return any(name.encode() in path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("part", ["images", "labels"])
@pytest.mark.parametrize("change", [os.unlink, lambda path: save(path, scene(9, (9, 9))[1])])
def test_no_copy_and_no_name_outlasts_its_original_beyond_the_next_command(
    data, folder, monkeypatch, part, change
):
    load(data)
    load(data, image_size=[8, 8])
    change(data / part / "c0.png")
    # The command need not know of the cache.
    monkeypatch.delenv("SECURE_FL_CACHE")
    main(["status", "nobody"])
    assert len(stored(folder)) == 10
    assert mentions(folder, "c1.png")
    assert not mentions(folder, "c0.png")


def test_a_copy_goes_with_one_file_of_its_series(tmp_path, folder):
    for number in range(3):
        series(tmp_path / f"c{number}", scene(number, VOLUME)[0].astype(np.uint16))
    (tmp_path / "list.csv").write_text("image,label\nc0,organ\nc1,organ\nc2,organ\n")
    load(tmp_path / "list.csv", task="classification", image_size=list(VOLUME))
    (tmp_path / "c0/IM1").unlink()
    sweep()
    assert len(stored(folder)) == 2


def test_a_patient_who_is_taken_off_the_list_leaves_the_cache(data, folder):
    load(manifest(data, [[n] for n in range(6)], "image,label"))
    load(manifest(data, [[n] for n in range(5)], "image,label"))
    assert len(stored(folder)) == 5


@pytest.mark.parametrize("off", [("SECURE_FL_CACHE_GB", "0"), ("SECURE_FL_CACHE", "")])
def test_turning_a_lasting_cache_off_empties_it(data, folder, monkeypatch, off):
    load(data)
    monkeypatch.setenv(*off)
    load(data)
    assert not stored(folder)
    assert not mentions(folder, ".png")


def test_no_sweep_takes_the_copies_that_a_process_is_using(data, folder):
    loaded = load(data)
    age(folder, LASTING_SECONDS + 1)
    sweep()
    assert len(stored(folder)) == 6
    del loaded
    sweep()
    assert not stored(folder)


def zero(path, start, count=16):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(count))


def test_a_change_of_any_byte_or_a_swap_of_files_is_noticed(data, folder):
    load(data)
    path, other, *_ = stored(folder)
    content = bytearray(path.read_bytes())
    assert prepared.is_intact(path.name, memoryview(content), whole=True)
    assert not prepared.is_intact(other.name, memoryview(content), whole=False)
    facts = content.index(b'{"samples"')
    for place in range(len(content)):
        content[place] ^= 1
        assert not prepared.is_intact(path.name, memoryview(content), whole=True)
        if place < facts + 100 and not 8 + content[0] + 256 * content[1] <= place < facts:
            assert not prepared.is_intact(path.name, memoryview(content), whole=False)
        content[place] ^= 1


@pytest.fixture
def large_files(monkeypatch):
    """Treats the tiny files as volumes are treated. Gives a spy on the checks."""
    monkeypatch.setattr(case_store, "_CHECKED_AT_EVERY_USE", 0)
    monkeypatch.setattr(case_store, "SETTLED_SECONDS", 0.02)
    monkeypatch.setattr(case_store, "is_intact", spy := Mock(wraps=prepared.is_intact))
    return spy


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_zeroed_pixels_are_prepared_again_and_mended(data, folder, reads, request, large, restart):
    if large:
        request.getfixturevalue("large_files")
    loaded = load(data)
    time.sleep(0.03)
    expected, before = everything(loaded), {path: path.read_bytes() for path in stored(folder)}
    for path, content in before.items():
        zero(path, len(content) - 100)
        assert path.read_bytes() != content
    assert everything(load(data) if restart else loaded) == expected
    assert reads.call_count == 12
    assert before == {path: path.read_bytes() for path in stored(folder)}


def test_a_start_reads_no_large_file_whole_and_training_reads_each_once_an_hour(
    data, large_files, monkeypatch
):
    def whole():
        return sum(call.args[2] for call in large_files.call_args_list)

    load(data)
    loaded = load(data)
    assert not whole()
    time.sleep(0.03)
    assert everything(loaded) == everything(loaded)
    assert whole() == 6
    monkeypatch.setattr(case_store, "RECHECK_SECONDS", -1)
    _ = loaded.train.samples[0].pixels
    assert whole() == 7


def test_check_mends_every_damaged_file(data, folder, tmp_path):
    config = study(paired(data, 40))
    load(data)
    before = {path: path.read_bytes() for path in stored(folder)}
    for path, content in before.items():
        zero(path, len(content) - 100)
    assert not check_site(config, config.sites[0], tmp_path, tmp_path / "sheet.png")[0].problems
    assert before == {path: path.read_bytes() for path in stored(folder)}


def test_a_limit_that_is_no_number_is_refused(data, monkeypatch):
    monkeypatch.setenv("SECURE_FL_CACHE_GB", "lots")
    with pytest.raises(InputError, match="SECURE_FL_CACHE_GB: is 'lots'"):
        load(data)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_process_with_other_variables_can_be_given_this_ones_cache(
    tmp_path, monkeypatch, folder, lasting
):
    def cache():
        opened = Cache("data", tmp_path)
        return opened.folder, opened.limit, Cache("data", None).usable

    if not lasting:
        monkeypatch.delenv("SECURE_FL_CACHE")
    ours, handed = cache(), cache_variables()
    assert ours == (folder if lasting else site_home(".cache") / "images", 10**11, lasting)
    theirs = dict.fromkeys(("SECURE_FL_HOME", "SECURE_FL_CACHE"), str(tmp_path))
    for name, value in (theirs | {"SECURE_FL_CACHE_GB": "1"} | handed).items():
        monkeypatch.setenv(name, value)
    assert cache() == ours


def _fill(first):
    cache = Cache(first, None)
    cache.claim({f"{number:064x}": {} for number in range(first, first + 40)}, {})
    for number in range(first, first + 40):
        cache.add(f"{number:064x}", bytes([number]) * 1000)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_write_whole_files_and_together_keep_to_the_limit(folder, monkeypatch):
    monkeypatch.setenv("SECURE_FL_CACHE_GB", str(45_000 / 1e9))
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        list(pool.map(_fill, [0, 20]))
    assert 20 <= len(stored(folder)) <= 45
    assert all(p.read_bytes() == bytes([int(p.name, 16)]) * 1000 for p in stored(folder))


def test_listing_files_and_reading_their_headers_counts_as_progress(tmp_path):
    series(tmp_path / "c0", scene(0, VOLUME)[0].astype(np.uint16))
    for listing in (
        lambda: find_items(tmp_path, 2, Concerns()),
        lambda: is_volume(tmp_path / "c0"),
    ):
        before = progress_count()
        listing()
        assert progress_count() - before >= VOLUME[2]


def test_a_terminal_gets_a_progress_bar(data, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    load(data)
    assert "Preparing images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "bits", "kind"), [(16, 32, np.uint8), (11, 32, np.float32), (11, 16, np.uint16)]
)
def test_grey_is_stored_once_and_no_wider_than_needed(tmp_path, size, bits, kind):
    data = paired(tmp_path / "data", 4)
    path = save(data / "images/c0.png", np.stack([scene(0)[0]] * 3, -1))
    settings = {"image_size": [12, size], "channels": 3}
    sample = by_name(load(data, preprocessing={"bits": bits}, **settings))["images/c0.png"]
    assert (sample.pixels.shape, sample.pixels.dtype) == ((1, 12, size), kind)
    exact = prepare_image(read_scan(path, 2), recipe(**settings))[0]
    assert sample.image.shape == exact.shape
    assert np.abs(sample.image - exact).max() <= (bits == 16) * 0.51 / 65535


def test_large_arrays_are_mapped_and_a_crop_is_a_part_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "_SMALLEST_MAPPED", 0)
    data = paired(tmp_path / "data", 3, VOLUME, ".nii.gz")
    sample = load(data, image_size=[4, 4, 4], preprocessing={"fit": "patches"}).train.samples[0]
    assert not (sample.pixels.flags.writeable or sample.label.flags.writeable)
    window = np.s_[2:6, 5:9, 1:5]
    assert np.array_equal(sample.read(window), sample.image[:, *window])
    assert sample.foreground_at(sample.foreground - 1) == tuple(np.argwhere(sample.label)[-1])


def test_every_foreground_pixel_is_found_by_its_rank():
    label = np.random.default_rng(0).choice(
        np.uint8([0, 3, IGNORED]), (9, 50, 60), p=[0.9, 0.01, 0.09]
    )
    label[2:6] = 0
    sample = Sample(np.zeros((1, *label.shape), np.float32), label)
    places = [sample.foreground_at(rank) for rank in range(sample.foreground)]
    assert np.array_equal(places, np.argwhere(label == 3))


@pytest.mark.parametrize("step", [(6, 6, 6), (1.5, 1, 3), (2.1, 0.5, 1)])
def test_a_volumes_mask_is_resampled_as_if_each_class_were_resized_whole(step):
    rng = np.random.default_rng(0)
    blocks = rng.integers(9, size=(7, 7, 7), dtype=np.uint8) * (rng.random((7, 7, 7)) < 0.1)
    labels = blocks.repeat(21, 0).repeat(9, 1).repeat(3, 2)[:144, :60, :18]
    shape = tuple(int(size / each) for size, each in zip(labels.shape, step, strict=True))
    expected = strongest(((index, labels == index) for index in np.unique(labels)), shape)
    assert np.array_equal(resize_labels(labels, shape), expected)
    assert np.mean(resize_labels(labels, shape, same_ties=False) == expected) > 0.98


def test_a_file_name_that_is_not_text_is_cached_too(data, reads):
    for part in ("images", "labels"):
        (data / part / "c0.png").rename(data / part / os.fsdecode(b"c\xe9.png"))
    assert everything(load(data)) == everything(load(data))
    assert reads.call_count == 6

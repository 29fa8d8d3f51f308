"""Image directories: their layouts, formats and transparency."""

import functools
import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.config.compose import ConfigRequest
from pipeline.data.readers import array_inputs
from pipeline.data.readers.image_layout import label_images
from pipeline.errors import InputError
from pipeline.stages.download import download_data
from pipeline.stages.prepare import fit_preprocessing, read_raw_dataset


@functools.cache
def compose_image_config():
    return ConfigRequest.from_overrides(["data=images", "data.folds=1"]).compose_config().data


def write_photos(directory, suffix=".png", image_format=None, count=8):
    """Write `count` random RGB images. If `image_format` is None, Pillow derives it from `suffix`."""
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(list(directory.name.encode()))
    for index, pixels in enumerate(generator.integers(60, 200, (count, 6, 6, 3), np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}{suffix}", image_format)


def write_icons(directory, level, mode="RGBA"):
    """Write images of the uniform grey `level` whose alpha channels are random masks, and return the masks."""
    directory.mkdir(parents=True)
    masks = np.random.default_rng(list(directory.name.encode())).random((8, 6, 6)) < 0.3
    for index, mask in enumerate(masks):
        if mode == "P":
            icon = Image.fromarray(mask.astype(np.uint8))
            icon.putpalette([level] * 6)
            icon.save(directory / f"{index}.png", transparency=0)
        else:
            icon = Image.new("LA", (6, 6), level)
            icon.putalpha(Image.fromarray(255 * mask.astype(np.uint8)))
            icon.convert(mode).save(directory / f"{index}.png")
    return masks


def download_directory(root, **overrides):
    """Run the download stage on the image directory `root`. `overrides` are `data` keys."""
    return download_data(compose_image_config().model_copy(update={"path": str(root), **overrides}))


def fit_directory(root):
    """Return the `RawDataset` and the fitted `DataInfo` of the image directory `root`."""
    files = download_directory(root)
    raw_dataset = read_raw_dataset(files)
    return raw_dataset, fit_preprocessing(raw_dataset, files.data_config).info


def label_directories(directories, reader=3):
    """Return (class name, is_test) for one image in each of `directories`, and the notes as one string."""
    images, notes = label_images("root", [f"{directory}/0.png" for directory in directories], reader)
    return [(image.class_name, image.is_test) for image in images], " ".join(notes)


@pytest.mark.parametrize(
    ("training_directories", "test_directories"),
    [
        (["TrainData"], ["TestData"]),
        (["trainingSet", "validationSet"], ["testSet"]),
        (["train2024", "val2024"], []),
        (["TRAINSET", "dev"], ["holdout"]),
        (["imagesTrain"], ["testimages", "Test2"]),
        (["learn"], ["test"]),
    ],
)
def test_split_directories_are_not_classes(training_directories, test_directories):
    splits = [*training_directories, *test_directories]
    actual, _ = label_directories([f"{split}/{name}" for split in splits for name in ("oak", "elm")])
    assert actual == [(name, split in test_directories) for split in splits for name in ("oak", "elm")]


@pytest.mark.parametrize(
    "directories",
    [
        ["oak/train", "elm/train", "oak/test", "elm/test"],
        ["oak", "elm", "test/oak", "test/elm"],
    ],
)
def test_splits_are_found_within_and_beside_class_directories(directories):
    assert label_directories(directories)[0] == [("oak", False), ("elm", False), ("oak", True), ("elm", True)]


@pytest.mark.parametrize(
    "directories",
    [
        ["trainer/a", "testudo/a", "valley/a"],
        ["BulletTrain/n700", "BulletTrain/e5", "Car/sedan"],
        ["TestTube", "Beaker"],
        ["test1", "test2"],
    ],
)
def test_class_names_that_resemble_split_names_remain_classes(directories):
    assert label_directories(directories)[0] == [(directory.partition("/")[0], False) for directory in directories]


def test_split_directories_without_classes_are_rejected():
    with pytest.raises(InputError, match="no class directory"):
        label_directories(["TrainData", "TestData"])


def test_ambiguous_class_level_is_reported():
    _, notes = label_directories(["north/oak", "north/elm", "south/oak", "south/elm"])
    assert "top-level directories (north, south), each of which has the subdirectories elm, oak" in notes


@given(st.sets(st.lists(st.sampled_from(["train", "TestSet", "val", "oak", "elm"]), max_size=3).map(tuple), min_size=1))
def test_every_image_is_labelled_or_counted_as_skipped(directories):
    paths = ["/".join([*directory, "0.png"]) for directory in sorted(directories)]
    try:
        images, notes = label_images("root", paths, 3)
    except InputError:
        return
    skipped_count = len(paths) - len(images)
    assert not skipped_count or f"Skipped {skipped_count} image(s)" in notes[-1]


def test_pillow_formats_are_read_regardless_of_suffix(tmp_path):
    formats = {".jp2": None, ".tga": None, ".pcx": None, ".smiling": "GIF", "": "PNG"}
    for index, (suffix, image_format) in enumerate(formats.items()):
        write_photos(tmp_path / f"class{index}", suffix, image_format)
    raw_dataset, _ = fit_directory(tmp_path)
    assert raw_dataset.y["class"].value_counts().tolist() == [8] * 5
    assert raw_dataset.notes == []


def test_skipped_entries_are_counted_in_training_and_in_prediction(tmp_path):
    for name in ("oak", "elm", ".ash"):
        write_photos(tmp_path / name)
    (tmp_path / "yew").mkdir()
    for name in ("yew/1.heic", "yew/2.HEIC", "oak/labels.txt"):
        (tmp_path / name).write_text("not decodable")
    expected = [
        "Skipped 3 file(s) that are not in a readable image format: 2 .heic, 1 .txt.",
        "Skipped 1 hidden file(s) or directories: .ash.",
        "Found no readable image in 1 directory(ies): yew.",
    ]
    _, info = fit_directory(tmp_path)
    assert info.notes == expected
    messages = []
    ((names, _),) = array_inputs.read_image_chunks(tmp_path, info.features, messages.append)
    assert (len(names), messages) == (16, expected)


def test_reader_2_keeps_its_file_list_hash_and_classes(tmp_path):
    for name in ("TrainData/oak", "TestData/oak"):
        write_photos(tmp_path / name, count=1)
    write_photos(tmp_path / "TrainData/elm", ".jp2")
    expected = hashlib.sha256()
    for name in ("TestData/oak/0.png", "TrainData/oak/0.png"):
        expected.update(name.encode() + b"\0" + hashlib.sha256((tmp_path / name).read_bytes()).digest())
    files = download_directory(tmp_path, reader=2)
    assert files.data_config.sha256 == expected.hexdigest() != download_directory(tmp_path).data_config.sha256
    assert read_raw_dataset(files).y["class"].tolist() == ["TestData", "TrainData"]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("levels", "background"), [((0, 0), 255), ((255, 250), 0), ((0, 255), 128)])
def test_transparent_images_get_a_contrasting_background_in_training_and_prediction(tmp_path, mode, levels, background):
    masks = [write_icons(tmp_path / name, level, mode) for name, level in zip("ab", levels, strict=True)]
    expected = np.concatenate([np.where(mask, level, background) for mask, level in zip(masks, levels, strict=True)])
    raw_dataset, info = fit_directory(tmp_path)
    np.testing.assert_array_equal(raw_dataset.x, expected)
    np.testing.assert_array_equal(read_raw_dataset(download_directory(tmp_path), info).x, expected)
    ((_, pixels),) = array_inputs.read_image_chunks(tmp_path / "b/3.png", info.features)
    np.testing.assert_array_equal(pixels[0], expected[11])


def test_image_invisible_on_the_training_background_is_rejected_unless_fully_transparent(tmp_path):
    for name in "ab":
        write_icons(tmp_path / "icons" / name, 0)
    features = fit_directory(tmp_path / "icons")[1].features
    write_icons(tmp_path / "white", 255)
    with pytest.raises(InputError, match=r"0\.png becomes blank on grey level 255"):
        list(array_inputs.read_image_chunks(tmp_path / "white", features))
    Image.new("RGBA", (6, 6)).save(tmp_path / "blank.png")
    ((_, pixels),) = array_inputs.read_image_chunks(tmp_path / "blank.png", features)
    assert (pixels == 255).all()

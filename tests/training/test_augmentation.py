"""Image augmentation, compared with NumPy and with geometry."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline.config.schema import AugmentConfig
from pipeline.errors import InputError
from pipeline.stages.train import train_model
from pipeline.training.augmentation import augment_images
from pipeline.training.checkpoint import Checkpointer
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import load_trial_records, prepare_config_and_dataset
from tests.training.support import write_arrays


@pytest.fixture
def photos():
    return np.random.default_rng(0).uniform(0.1, 1, (200, 10, 14, 3)).astype("f")


def apply_augmentation(images, **options):
    return augment_images(AugmentConfig(**options), images, list(images.shape[1:]), np.array([0, 0])).numpy()


def trace_coordinates(side, **options):
    """Return the coordinates of the central pixels and those of their sources, as complex numbers around the centre."""
    coordinates = np.moveaxis(np.indices((side, side)), 0, -1).astype("f") - (side - 1) / 2  # as two channels
    centre = np.s_[side // 3 : -side // 3, side // 3 : -side // 3]  # whose sources are never clipped to the edge
    sources = apply_augmentation(np.tile(coordinates, (500, 1, 1, 1)), **options)
    return coordinates[centre] @ [1, 1j], sources[:, *centre] @ [1, 1j]


def test_flip_mirrors_the_configured_fraction_of_images(photos):
    np.testing.assert_array_equal(apply_augmentation(photos, flip=1.0), photos[:, :, ::-1])
    actual = apply_augmentation(photos, flip=0.25)
    is_mirrored, is_unchanged = ((actual == images).all((1, 2, 3)) for images in (photos[:, :, ::-1], photos))
    assert (is_mirrored ^ is_unchanged).all()
    assert 0.15 < is_mirrored.mean() < 0.35


def test_shift_moves_whole_pixels_and_pads_with_the_edge(photos):
    padded, actual = np.pad(photos, [(0, 0), (2, 2), (3, 3), (0, 0)], "edge"), apply_augmentation(photos, shift=0.2)
    crops = [padded[:, top : top + 10, left : left + 14] for top, left in itertools.product(range(5), range(7))]
    matches = np.array([(crop == actual).all((1, 2, 3)) for crop in crops])
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).sum() > 28


def test_rotation_preserves_distances_and_reaches_the_configured_angle():
    coordinates, sources = trace_coordinates(30, turn=20.0)
    np.testing.assert_allclose(abs(sources / coordinates), 1, atol=1e-4)
    angles = np.degrees(np.angle(sources / coordinates))
    assert np.ptp(angles, axis=(1, 2)).max() < 0.01
    assert [angles.min(), angles.max()] == pytest.approx([-20, 20], abs=0.5)


def test_scaling_reaches_the_configured_range():
    coordinates, sources = trace_coordinates(30, scale=0.2)
    extremes = [(sources.real / coordinates.real).min(), (sources.imag / coordinates.imag).max()]
    assert extremes == pytest.approx([0.8, 1.2], 0.01)


def test_elastic_deformation_is_smooth_and_has_the_configured_deviation():
    coordinates, sources = trace_coordinates(30, elastic=0.05)
    displacements = (sources - coordinates).real
    assert displacements.std() == pytest.approx(0.05 * 30, 0.1)
    assert np.diff(displacements).std() < 0.3


def test_erase_zeroes_exactly_one_rectangle(photos):
    actual = apply_augmentation(photos, erase=0.5)
    is_erased = (actual == 0).all(-1)
    np.testing.assert_array_equal(actual[~is_erased], photos[~is_erased])
    np.testing.assert_array_equal(is_erased, is_erased.any(2)[:, :, None] & is_erased.any(1)[:, None, :])
    assert (is_erased.any(2).sum(1).max(), is_erased.any(1).sum(1).max()) == (5, 7)


@settings(max_examples=15)
@given(
    st.tuples(st.integers(2, 9), st.integers(2, 9)),
    st.sampled_from([(), (1,), (3,)]),
    st.dictionaries(st.sampled_from(["shift", "turn", "scale", "elastic", "flip"]), st.floats(0, 0.5)),
)
def test_no_pixel_is_read_from_another_image(image_size, channel_shape, options):
    images = np.einsum("n,...->n...", np.arange(5), np.ones(image_size + channel_shape)).astype("f")
    np.testing.assert_allclose(apply_augmentation(images, **options), images, atol=1e-5)


def test_augmentation_compiles_with_xla_and_is_determined_by_the_seed(photos):
    options = {"shift": 0.1, "turn": 10.0, "elastic": 0.05, "flip": 0.5, "erase": 0.3}
    config = AugmentConfig(**options)
    compiled = tf.function(lambda x, seed: augment_images(config, x, [10, 14, 3], seed), jit_compile=True)
    first, repeated, *others = (compiled(photos, np.array(seed)).numpy() for seed in [(3, 4), (3, 4), (3, 5), (2, 4)])
    np.testing.assert_array_equal(first, repeated)
    assert all(abs(other - first).mean() > 0.05 for other in others)
    # XLA draws other random numbers, so only the statistics are comparable.
    assert first.std() == pytest.approx(apply_augmentation(photos, **options).std(), 0.05)


@pytest.mark.parametrize("fold_count", [1, 2])
def test_augmented_training_resumes_identically_and_scores_unaugmented_rows(module_store, tmp_path, fold_count):
    def train_digits(*overrides, interrupt_epoch=None):
        def on_epoch(curves):
            if len(curves["val/loss"]) - 1 == interrupt_epoch:
                raise KeyboardInterrupt

        config, dataset = prepare_config_and_dataset(
            module_store, f"data.folds={fold_count}", "train.stop_epoch=3", "model.whiten=30", *overrides
        )
        trainer = get_compiled_trainer(config, dataset)
        checkpointer = Checkpointer(tmp_path / "checkpoint.npz", config, 0 if interrupt_epoch else np.inf)
        _, state = train_model(trainer, config, dataset, checkpointer, on_epoch, None)
        return state.curves, trainer.hash_weights()

    plain_curves, plain_hash = train_digits()
    augmented_curves, augmented_hash = train_digits("augment=digits")
    _, other_seed_hash = train_digits("augment=digits", "seed=1")
    assert len({plain_hash, augmented_hash, other_seed_hash}) == 3
    assert [curve[0] for curve in augmented_curves.values()] == [curve[0] for curve in plain_curves.values()]
    with pytest.raises(KeyboardInterrupt):
        train_digits("augment=digits", interrupt_epoch=2)
    assert train_digits("augment=digits") == (augmented_curves, augmented_hash)


def test_augmentation_is_rejected_unless_rows_are_images(tmp_path, photos):
    with pytest.raises(InputError, match=r"augment needs images.*shape \(2,\)"):
        prepare_config_and_dataset(tmp_path, "data=circles", "augment=photos")
    data_overrides = write_arrays(tmp_path, photos[..., 0], np.arange(200) % 2)
    with pytest.raises(InputError, match=r"add data\.scale=pixels"):
        prepare_config_and_dataset(tmp_path, *data_overrides, "augment=photos")
    assert prepare_config_and_dataset(tmp_path, *data_overrides, "augment=photos", "data.scale=pixels")


@pytest.mark.slow
def test_augmentation_is_swept_plotted_converted_and_rerun(store):
    search_space = ("augment=digits,photos", "augment.shift=0.05,0.2", "sweep.trials=3", "sweep.ensemble=3")
    location = (f"store.dir={store}", "launcher=inline")
    result = pipeline.sweep(
        *search_space, "train.stop_epoch=3", "model.whiten=40", "data.folds=1", *location, quiet=True
    )
    for trial in load_trial_records(store):
        assert trial.config.augment.shift == trial.params["augment.shift"]
        assert bool(trial.config.augment.flip) == (trial.params["augment"] == "photos")
    assert Image.open(result.best.folder / "augmented.png").width == 990
    assert (result.best.folder / "onnx" / "model.onnx").exists()
    assert pipeline.rerun("best", *location, quiet=True).identical

"""Checkpoints: the state between two epochs, from which training resumes to bit-identical weights."""

import json
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.evaluation.curves import LearningCurves
from pipeline.system.files import hash_json, write_atomically
from pipeline.training.backend import Trainer, Weights


@dataclass
class TrainingState:
    """The progress of a run, apart from the trainer's variables."""

    curves: LearningCurves  # index 0 is the untrained network
    epoch: int  # the number of epochs trained
    selected_epoch: int  # the best or the last, by train.keep
    selected_weights: Weights
    logit_factor: float | None = None  # that calibration has applied to `selected_weights`


class Checkpointer:
    """Writes a run's checkpoint to `path`, at most once per `interval_seconds`, and reads it back."""

    def __init__(self, path: Path, config: RunConfig, interval_seconds: float) -> None:
        self.path, self.interval_seconds, self.last_save_time = path, interval_seconds, time.monotonic()
        # train.shortened grows while a trial trains, and never changes the epochs already trained.
        self.config_hash = hash_json(config.replace_keys(train={"shortened": []}).model_dump(exclude_defaults=True))

    def save_if_due(self, trainer: Trainer, state: TrainingState) -> None:
        """Write `state` and the variables of `trainer`, if an epoch has been trained and the interval has elapsed."""
        if state.epoch and time.monotonic() - self.last_save_time >= self.interval_seconds:
            header = json.dumps([self.config_hash, state.curves, state.epoch, state.selected_epoch, state.logit_factor])
            with write_atomically(self.path) as temporary_path:
                np.savez(temporary_path, header, *state.selected_weights, *trainer.get_state())
            self.last_save_time = time.monotonic()

    def load_state(self, trainer: Trainer) -> TrainingState | None:
        """Restore `trainer` and return the saved state; None if the file is missing, corrupt or of another config."""
        try:
            with np.load(self.path) as archive:
                header, *arrays = archive.values()
        except FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError:
            return None  # training from the start gives the same result
        # Checkpoints of earlier releases have no logit factor.
        config_hash, curves, epoch, selected_epoch, *logit_factor = json.loads(str(header))
        if config_hash != self.config_hash:
            return None
        weight_count = len(trainer.get_weights())
        trainer.restore_state(arrays[weight_count:])
        return TrainingState(curves, epoch, selected_epoch, arrays[:weight_count], *logit_factor)

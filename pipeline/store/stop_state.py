"""Run state that decides when training stops: the epoch of pruning, and the time budget's schedule truncations."""

from pydantic import BaseModel

from pipeline.config.schema import RunConfig, ScheduleTruncations


class StopState(BaseModel, frozen=True):
    """What a sweep decides while a trial trains. It enters the logged config when the run ends, for reruns."""

    halt_epoch: int | None  # after which the trial was pruned
    truncations: ScheduleTruncations

    @staticmethod
    def from_config(config: RunConfig) -> StopState:
        """Return the initial state of a run, which is empty unless `config` was logged by an earlier run."""
        return StopState(halt_epoch=config.train.halt_epoch, truncations=config.train.shortened)

    def merge_into(self, config: RunConfig) -> RunConfig:
        """Return a copy of `config` with this state as `train.halt_epoch` and `train.shortened`."""
        return config.replace_keys(train={"halt_epoch": self.halt_epoch, "shortened": self.truncations})

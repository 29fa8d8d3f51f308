"""A sweep's sweep.yaml: everything needed to rerun the sweep on any machine, and the results to compare with."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from pipeline.config.schema import FORMAT_VERSION, RunConfig, SweepConfig
from pipeline.config.search_space import GroupVariant, SearchSpace, parse_dimension
from pipeline.config.tree import validate_config
from pipeline.errors import InputError
from pipeline.search.ranking import Ranking
from pipeline.search.sweep_spec import TrialSummary
from pipeline.serving.stored_keys import STORED_MODEL_CONFIG
from pipeline.store.run_manifest import RunFingerprint, read_manifest, write_manifest

SWEEP_MANIFEST_FILENAME = "sweep.yaml"


class SweepManifest(BaseModel, frozen=True):
    """The contents of sweep.yaml."""

    model_config = STORED_MODEL_CONFIG

    format: int = FORMAT_VERSION
    name: str
    base: RunConfig
    sweep: SweepConfig
    variants: list[GroupVariant]
    winner: str  # the name of the winning run
    fingerprint: RunFingerprint  # of the winning run
    trials: list[TrialSummary]

    @staticmethod
    def from_ranking(ranking: Ranking, fingerprint: RunFingerprint) -> SweepManifest:
        """Return the manifest of the finished sweep `ranking`, whose winner has `fingerprint`.

        Its only limit is the actual trial count, whichever limit ended the sweep.
        """
        spec, best_run = ranking.spec, ranking.best_run
        assert best_run
        limits = {"trials": len(ranking.trials), "timeout": None, "trial_timeout": None, "patience": None}
        return SweepManifest(
            name=spec.name,
            base=spec.base_config,
            sweep=spec.sweep_config.model_copy(update=limits),
            variants=spec.space.variants,
            winner=best_run.name,
            fingerprint=fingerprint,
            trials=[TrialSummary.model_validate(trial, from_attributes=True) for trial in ranking.trials],
        )

    @property
    def space(self) -> SearchSpace:
        dimensions = {key: parse_dimension(key, text) for key, text in self.sweep.space.items()}
        return SearchSpace(dimensions=dimensions, variants=self.variants)

    def write_to_directory(self, directory: Path) -> Path:
        """Write sweep.yaml into `directory`, and return its path."""
        path = directory / SWEEP_MANIFEST_FILENAME
        write_manifest(path, self.model_dump(exclude={"format", "fingerprint"}), self.fingerprint)
        return path

    @staticmethod
    def from_file(path: Path) -> SweepManifest:
        """Return the manifest at `path`. Raise InputError if it is unreadable or invalid, or has a newer format."""
        tree = read_manifest(path)
        try:
            return SweepManifest.model_validate(tree | {"base": validate_config(RunConfig, tree.get("base", {}))})
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise InputError(f"{path} is corrupt or was edited. At {key}: {first_error['msg']}.") from None

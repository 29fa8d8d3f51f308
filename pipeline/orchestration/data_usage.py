"""Reference tracking for garbage collection: which prepared arrays, inputs and notebook modules a store's runs use."""

import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.schema import DataConfig, TableDataConfig
from pipeline.search.sweep_spec import SweepSpec
from pipeline.stages.prepare import get_prepared_directory
from pipeline.store.store import Store

_MODULE_NAME_PATTERN = re.compile(r"notebook_[0-9a-f]+")  # as in_memory_inputs.py names them


@dataclass(frozen=True)
class DataUsage:
    """The data and the notebook modules that the records and sweep specs in `store` refer to."""

    store: Store
    data_configs_by_directory: dict[Path, list[DataConfig]]  # by prepared directory
    module_names: set[str]

    @staticmethod
    def from_store(store: Store, excluded_parent_id: str | None = None) -> DataUsage:
        """Collect the references of every sweep and run in `store` except `excluded_parent_id`.

        Raises CorruptFileError if a record is unreadable, since it may refer to anything.
        """
        usage = DataUsage(store, {}, set())
        for parent_id in store.records.list_parent_ids():
            if parent_id == excluded_parent_id:
                continue
            # Queued remote jobs have only the spec, which may also name code that no trial has used yet.
            if spec := SweepSpec.find_in_store(store, parent_id):
                usage._add_references(spec.base_config.data, spec.model_dump_json())
            for key in store.records.list_keys(parent_id):
                if record := store.records.load(key):
                    usage._add_references(record.config.data, record.config.model_dump_json())
        return usage

    def _add_references(self, data_config: DataConfig, config_json: str) -> None:
        data_configs = self.data_configs_by_directory.setdefault(get_prepared_directory(data_config, self.store), [])
        if data_config not in data_configs:
            data_configs.append(data_config)
        self.module_names.update(_MODULE_NAME_PATTERN.findall(config_json))

    def list_unused_paths(self) -> list[Path]:
        """Return the prepared directories with their lock files, the inputs and the modules that nothing refers to.

        Remove them only under the exclusive usage lock, held since before `from_store`.
        """
        paths = self.store.paths
        # An input is identified by its content's hash, since the stored paths are wrong once the store has moved.
        used_inputs = {
            paths.get_input_path(sha256, "")
            for data_configs in self.data_configs_by_directory.values()
            for config in data_configs
            for sha256 in (config.sha256, config.test_sha256 if isinstance(config, TableDataConfig) else None)
            if sha256
        }
        matches_by_path = {
            path: _MODULE_NAME_PATTERN.fullmatch(path.name.partition(".")[0])
            for path in paths.code_directory.rglob("*.py*")
        }
        unused_prepared = [
            path for path in paths.list_prepared_directories() if path not in self.data_configs_by_directory
        ]
        return [
            *unused_prepared,
            *(path.with_suffix(".lock") for path in unused_prepared),
            *(path for path in paths.list_input_directories() if path not in used_inputs),
            *(path for path, match in matches_by_path.items() if match and match[0] not in self.module_names),
        ]

"""Detecting duplicate points of a search space, and finding a configuration that has not been tried."""

import itertools
import math
import random
from collections.abc import Container, Iterator

from pipeline.config.schema import ConfigValue
from pipeline.config.search_space import Dimension, SearchPoint, SearchSpace
from pipeline.config.tree import flatten_tree
from pipeline.search.sweep_spec import SweepSpec
from pipeline.system.files import hash_json
from pipeline.training import auto_config

_RANDOM_PROBE_COUNT = 100  # these find an untried configuration in a large space, which is then never enumerated
# The relative position that represents a continuous range: its smallest network, at a value in no `sweep.start`.
_CONTINUOUS_OFFSET = math.pi * 1e-6


class ConfigurationIndex:
    """The configurations of the sweep `spec`. Points that resolve to one config, ignoring the seed, have one key."""

    def __init__(self, spec: SweepSpec) -> None:
        self.spec = spec
        seed_dimension = spec.space.dimensions.get("seed")
        self._first_seed: SearchPoint = {"seed": seed_dimension.get_value_at(0)} if seed_dimension else {}
        self._keys_by_repr: dict[str, str] = {}
        points = itertools.chain(_sample_probes(spec.space), _enumerate_points(spec.space))
        self._unread_candidates = filter(spec.is_within_parameter_limit, (point | self._first_seed for point in points))
        self._candidates: list[SearchPoint] = []

    def get_key(self, point: SearchPoint) -> str:
        """Return the hash that identifies the configuration of `point`."""
        point = point | self._first_seed
        if (point_repr := repr(point)) not in self._keys_by_repr:
            # Resolving takes a millisecond, and duplicates are likely only if all ranges are finite.
            is_continuous = any(math.isinf(self.spec.space.dimensions[key].cardinality) for key in point)
            values = point if is_continuous else self._resolve_values(point)
            # Optuna steps through a range to 0.30000000000000004 where `sweep.start` has 0.3.
            rounded = {key: f"{value:.12g}" if type(value) in (int, float) else value for key, value in values.items()}
            self._keys_by_repr[point_repr] = hash_json(rounded)
        return self._keys_by_repr[point_repr]

    def _resolve_values(self, point: SearchPoint) -> SearchPoint:
        """Return the flattened config that `point` trains with, without the sections `data` and `runtime`."""
        spec = self.spec
        config = auto_config.resolve_auto_values(spec.space.build_config(spec.base_config, point), spec.data_info)
        config = config.replace_keys(train={"batch_size": auto_config.get_effective_batch_size(config, spec.data_info)})
        return flatten_tree(config.model_dump(exclude={"data", "runtime"}))

    def find_untried_point(self, tried_keys: Container[str]) -> SearchPoint | None:
        """Return the first point, in a fixed order, whose key is not in `tried_keys`; None if there is none."""
        return next((point for point in self._iterate_candidates() if self.get_key(point) not in tried_keys), None)

    def _iterate_candidates(self) -> Iterator[SearchPoint]:
        """Yield the points within `sweep.max_parameters`, generating each only once."""
        yield from self._candidates
        for point in self._unread_candidates:
            self._candidates.append(point)
            yield point


def _sample_probes(space: SearchSpace) -> Iterator[SearchPoint]:
    """Return a lazy sequence of random points of `space`, which is the same on every call."""
    generator = random.Random(0)

    def sample_value(key: str) -> ConfigValue:
        return _get_value(space.dimensions[key], generator.randrange(_count_values(space.dimensions[key])))

    return (space.build_point(sample_value) for _ in range(_RANDOM_PROBE_COUNT))


def _enumerate_points(space: SearchSpace) -> Iterator[SearchPoint]:
    """Yield every point lazily, with one value for each continuous range. Inactive keys are not expanded."""
    indices: dict[str, int] = {}  # in the order in which `SearchSpace.build_point` requests the keys

    def get_current_value(key: str) -> ConfigValue:
        return _get_value(space.dimensions[key], indices.setdefault(key, 0))

    while True:
        yield space.build_point(get_current_value)
        while True:
            if not indices:
                return
            key, index = indices.popitem()
            if index + 1 < _count_values(space.dimensions[key]):
                indices[key] = index + 1
                break


def _count_values(dimension: Dimension) -> int:
    """Return the cardinality of `dimension`, or 1 if it is continuous."""
    return 1 if math.isinf(dimension.cardinality) else int(dimension.cardinality)


def _get_value(dimension: Dimension, index: int) -> ConfigValue:
    """Return the value at `index` or, if `dimension` is continuous, its one representative value."""
    if math.isinf(dimension.cardinality):
        return dimension.low + _CONTINUOUS_OFFSET * (dimension.high - dimension.low)
    return dimension.get_value_at(index)

"""The config schema: the type and range of every key. The keys' defaults and meanings are in conf/.

A default here applies only to stored configs that lack the key, and must reproduce their results. A key at such a
default is omitted from every hash, so adding one changes no sweep's or data set's identity.
Pickled estimators store these class names: see pipeline/pickle_migrations.py.
"""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, JsonValue, Tag
from pydantic_core import PydanticCustomError

from pipeline.serving.format_directives import find_format_error

# Increment when the same config and data would train to different weights. It is part of a sweep's identity.
TRAINING_VERSION = 1
# Increment when a data file would be parsed differently. A stored run keeps its own version, in `data.reader`.
READER_VERSION = 3
# The version of the store's layout and of the logged config.
FORMAT_VERSION = 3
MAX_TRIALS = 100_000
INLINE_TIMEOUT_MESSAGE = "launcher=inline cannot stop a trial, so sweep.trial_timeout needs launcher=local."
# The keys of METRICS in evaluation/metrics.py, which imports this package. A test keeps the two equal.
BUILTIN_METRIC_NAMES = (
    "loss", "balanced_accuracy", "accuracy", "roc_auc", "average_precision", "f1", "rmse", "mae", "r2",
)  # fmt: skip

ConfigValue = bool | int | float | str | None  # the scalar value of one key
Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(ge=1)]
Epoch = Annotated[int, Field(ge=1, le=1_000_000)]
# Pairs [epoch, last epoch]: after that epoch, the time budget moved the run's end to that last epoch.
ScheduleTruncations = Annotated[list[Annotated[list[Epoch], Field(min_length=2, max_length=2)]], AfterValidator(sorted)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
UnitFraction = Annotated[float, Field(ge=0, lt=1)]
# A validation error quotes a field's description.
OptionalSeconds = Annotated[PositiveFloat | None, Field(description="in seconds")]
ImageSideFraction = Annotated[float, Field(ge=0, description="a fraction of the image's side")]
# YAML parses a column index, or a name such as 2024, as a number.
CoercedString = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
CoercedStringList = Annotated[
    list[CoercedString], BeforeValidator(lambda value: [value] if type(value) in (str, int) else value)
]

Activation = Literal[
    "relu", "leaky_relu", "tanh", "sigmoid", "celu", "elu", "exponential", "gelu", "glu", "hard_shrink", "hard_sigmoid",
    "hard_silu", "hard_swish", "hard_tanh", "linear", "log_sigmoid", "log_softmax", "mish", "relu6", "selu", "silu",
    "soft_shrink", "softmax", "softplus", "softsign", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus",
    "swish", "tanh_shrink",
]  # fmt: skip


def _validate_metric_name(name: str) -> str:
    """Return `name` if it is a built-in metric or has the form MODULE.FUNCTION, else raise a pydantic error."""
    if name not in BUILTIN_METRIC_NAMES and not re.fullmatch(r"\w+(\.\w+)+", name):
        raise PydanticCustomError(
            "metric", f"{', '.join(map(repr, BUILTIN_METRIC_NAMES))}, or your own MODULE.FUNCTION"
        )
    return name


def _validate_time_format(time_format: str) -> str:
    """Return `time_format` if it is a supported strptime format, else raise a pydantic error."""
    if requirement := find_format_error(time_format):
        raise PydanticCustomError("time_format", "{requirement}", {"requirement": requirement})
    return time_format


MetricName = Annotated[str, AfterValidator(_validate_metric_name)]
TimeFormat = Annotated[str, AfterValidator(_validate_time_format)]


class ConfigSection(BaseModel):
    """The base of every section: immutable, strictly typed, and without unknown keys or non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, serialize_by_alias=True, defer_build=True
    )


class DataConfig(ConfigSection):
    """The `data` keys that all data sets have: the source, the splits and the preprocessing."""

    name: str
    path: CoercedString | None
    sha256: Sha256 | None
    task: Literal["auto", "classification", "multilabel", "regression"]
    scale: Literal["auto", "pixels", "standardize", "none"]
    val_fraction: UnitFraction | Auto
    folds: Annotated[int, Field(ge=1, le=20)] | Auto = 1
    test_fraction: UnitFraction
    split_seed: Seed
    fold: Seed
    group_identical: bool | Auto
    class_weights: bool | Auto
    embed: bool = False
    transform: Literal["auto", "log", "none"] = "none"
    reader: Annotated[int, Field(ge=1, le=READER_VERSION)] = 1

    @property
    def holdout_fraction(self) -> float:
        """The fraction of the training rows that is held out for validation when there is no cross-validation."""
        return 0.1 if self.val_fraction == "auto" else float(self.val_fraction)

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the fields that determine the prepared arrays: content hashes and options, but not file paths."""
        return self.model_dump(exclude={"path", "test_path"}, exclude_defaults=True)


class ArrayDataConfig(DataConfig):
    """A built-in data set, or the user's .npz file."""

    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "circles", "npz"]


class ImageDataConfig(DataConfig):
    """The user's image files, in one directory per class."""

    name: Literal["images"]
    image_size: Annotated[int, Field(ge=1, le=1024)] | Auto


class TableDataConfig(DataConfig):
    """The user's tabular file: its columns' roles and how it is parsed."""

    name: Literal["table"]
    target: CoercedStringList
    drop: CoercedStringList
    types: dict[CoercedString, Literal["number", "category", "date"]]
    formats: dict[CoercedString, TimeFormat] = {}
    test_path: CoercedString | None
    test_sha256: Sha256 | None
    group: CoercedString | None
    time: CoercedString | None
    allow_leak: bool
    encoding: str
    separator: Annotated[str, Field(min_length=1, max_length=1)] | Literal["auto", "tab", "space"]
    header: bool | Auto
    decimal: Literal["auto", "point", "comma"]
    day_first: bool | Auto
    sheet: CoercedString | None
    merge_labels: bool | Auto = "auto"
    weight: CoercedString | None = None


class ModelConfig(ConfigSection):
    """The `model` keys that all architectures have: the output activation and the loss."""

    architecture_name: ClassVar[str]  # selects the module in pipeline/models/ that builds it

    head: Literal["auto", "softmax", "sigmoid", "tanh", "linear"]
    loss: Literal["auto", "cross_entropy", "mse", "mae", "huber", "poisson"]
    label_smoothing: UnitFraction | Auto


class DenseModelConfig(ModelConfig):
    """The built-in multilayer perceptron (MLP)."""

    architecture_name = "mlp"

    width: Annotated[int, Field(ge=1, le=1_000_000)]
    depth: Annotated[int, Field(ge=0, le=1000)]
    taper: Annotated[float, Field(gt=0, le=2)]
    activation: Activation
    slope: NonNegativeFloat
    init: Literal["glorot", "he", "normal"]
    init_std: PositiveFloat
    dropout: UnitFraction
    input_dropout: UnitFraction
    l1: NonNegativeFloat
    l2: NonNegativeFloat
    batch_norm: bool
    whiten: Annotated[int, Field(ge=0)] | Auto = 0
    embedding: Annotated[int, Field(ge=0, le=64)] = 0
    detail: PositiveFloat = 3.0

    def get_hidden_widths(self) -> list[int]:
        """Return the number of units of each of the `depth` hidden layers: `width`, times `taper` per layer."""
        return [max(1, round(self.width * self.taper**layer_index)) for layer_index in range(self.depth)]


class CustomModelConfig(ModelConfig):
    """A custom Keras model. `target` names the function that builds it, and every extra key is an argument."""

    model_config = ConfigDict(extra="allow")
    architecture_name = "custom"
    target: str = Field(alias="_target_")
    source_sha256: str


class OptimizerConfig(ConfigSection):
    """The `optimizer` keys that all optimizers have."""

    name: str
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat


class AdamConfig(OptimizerConfig):
    """Adam or AdamW."""

    name: Literal["adam", "adamw"]
    beta_1: UnitFraction
    beta_2: UnitFraction
    epsilon: PositiveFloat


class SGDConfig(OptimizerConfig):
    """Stochastic gradient descent with momentum."""

    name: Literal["sgd"]
    momentum: UnitFraction
    nesterov: bool


class RMSpropConfig(OptimizerConfig):
    """RMSprop, whose average of squared gradients decays by `rho` per step."""

    name: Literal["rmsprop"]
    rho: UnitFraction
    momentum: UnitFraction
    epsilon: PositiveFloat


class MuonConfig(OptimizerConfig):
    """Muon for the hidden layers' kernels, and Adam for all other weights."""

    name: Literal["muon"]
    momentum: UnitFraction


class AugmentConfig(ConfigSection):
    """Data augmentation of training images. 0 disables a transformation."""

    shift: Annotated[ImageSideFraction, Field(le=0.5)] = 0.0
    turn: Annotated[float, Field(ge=0, le=180)] = 0.0
    scale: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    elastic: Annotated[ImageSideFraction, Field(le=0.5)] = 0.0
    flip: Annotated[float, Field(ge=0, le=1, description="the probability that an image is mirrored, such as 0.5")] = (
        0.0
    )
    erase: Annotated[ImageSideFraction, Field(le=1)] = 0.0

    @property
    def is_enabled(self) -> bool:
        return any(self.model_dump().values())


class TrainConfig(ConfigSection):
    """The training loop: epochs, early stopping, batch size, learning rate schedule and calibration."""

    stop_epoch: Epoch
    patience: PositiveInt | None
    keep: Literal["best", "last"]
    batch_size: PositiveInt | Auto
    average_weights: bool
    schedule: Literal["constant", "cosine", "triangle"]
    fraction: Annotated[float, Field(gt=0, le=1)]
    halt_epoch: Epoch | None
    metric: MetricName | None = None
    threshold: float | None = None
    calibrate: bool | PositiveFloat | Auto = False
    shortened: ScheduleTruncations = []

    def get_planned_last_epoch(self, epoch: int, truncations: ScheduleTruncations) -> int:
        """Return the last epoch as planned once `epoch` had been trained, under the time budget's `truncations`."""
        return [self.stop_epoch, *(last_epoch for from_epoch, last_epoch in truncations if from_epoch <= epoch)][-1]

    def is_truncated_at(self, epoch: int) -> bool:
        """Return whether `epoch` is a last epoch that the time budget set, earlier than `stop_epoch`."""
        return epoch == self.get_planned_last_epoch(epoch, self.shortened) < self.stop_epoch


class RuntimeConfig(ConfigSection):
    """The device and numerical options, each of which affects bitwise reproducibility."""

    device: Literal["auto", "cpu", "gpu"]
    threads: Annotated[int, Field(ge=1, le=1024)]
    xla: bool | Auto
    precision: Literal["auto", "float32", "bfloat16"]
    onednn: bool


class SweepConfig(ConfigSection):
    """The hyperparameter search: its budget, objective, sampler, pruner and search space."""

    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)]
    timeout: OptionalSeconds
    trial_timeout: OptionalSeconds = None
    stall_seconds: PositiveFloat = 60
    name: Annotated[CoercedString, Field(min_length=1, max_length=200)] | None
    metric: Auto | MetricName
    sampler: Literal["tpe", "random", "grid"]
    pruner: Literal["asha", "hyperband", "median", "none"]
    ensemble: Annotated[int, Field(ge=1, le=100)] | Auto = 1
    start: list[dict[str, ConfigValue]] = []
    window: PositiveInt | Auto = "auto"
    max_parameters: PositiveInt | None = None
    patience: PositiveInt | None = None
    start_from: CoercedString | None = None
    space: dict[str, str]


class InlineLauncherConfig(ConfigSection):
    """One worker in the calling process."""

    name: Literal["inline"]
    workers: Literal[1]
    gpus: Literal[0, 1] | Auto


class LocalLauncherConfig(ConfigSection):
    """Worker processes on this machine."""

    name: Literal["local"]
    workers: Annotated[int, Field(ge=1, le=1024)] | Auto
    gpus: Annotated[int, Field(ge=0)] | Auto


class SlurmLauncherConfig(ConfigSection):
    """Workers as a Slurm job array."""

    name: Literal["slurm"]
    workers: Annotated[int, Field(ge=1, le=1000)]
    gpus: Annotated[int, Field(ge=0)]
    cpus: PositiveInt
    partition: CoercedString | None
    account: CoercedString | None
    time: PositiveInt
    memory: CoercedString | None
    setup: CoercedStringList
    options: dict[Annotated[str, Field(pattern="^[a-z][a-z_-]*$")], CoercedString | bool]


class StoreConfig(ConfigSection):
    """The store's directory, the MLflow tracking URI and the checkpoint interval."""

    dir: Annotated[CoercedString, Field(min_length=1)]
    tracking_uri: str | None
    checkpoint_seconds: NonNegativeFloat


def _get_model_tag(section: Any) -> str:
    """Return the union tag, custom or dense, of a `model` section that is either a dict or already validated."""
    is_custom = isinstance(section, CustomModelConfig) or (isinstance(section, dict) and "_target_" in section)
    return "custom" if is_custom else "dense"


AnyDataConfig = Annotated[ArrayDataConfig | ImageDataConfig | TableDataConfig, Field(discriminator="name")]


class EnsembleMemberConfig(ConfigSection):
    """One member of an ensemble: its weight in the average, and how its config differs from the others'."""

    weight: PositiveFloat
    settings: dict[str, JsonValue]  # its values of the keys in which the members differ
    refit: dict[str, JsonValue] = {}  # `train` keys that replace what validation selected, in a refit without it


class RunConfig(ConfigSection):
    """Everything that determines a run's result. It is logged, so it has no tracking URI and no shell commands."""

    seed: Seed
    data: AnyDataConfig
    model: Annotated[
        Annotated[DenseModelConfig, Tag("dense")] | Annotated[CustomModelConfig, Tag("custom")],
        Discriminator(_get_model_tag),
    ]
    optimizer: Annotated[AdamConfig | SGDConfig | RMSpropConfig | MuonConfig, Field(discriminator="name")]
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig
    runtime: RuntimeConfig
    ensemble: list[EnsembleMemberConfig] = Field(default=[], exclude_if=lambda members: not members)

    def replace_keys(self, **sections: dict[str, Any]) -> RunConfig:
        """Return an unvalidated copy with some keys replaced, as in `config.replace_keys(train={"halt_epoch": 3})`."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        )


class RootConfig(RunConfig):
    """A run's config, plus the sections that are not logged with a run: `sweep`, `launcher` and `store`."""

    sweep: SweepConfig
    launcher: Annotated[InlineLauncherConfig | LocalLauncherConfig | SlurmLauncherConfig, Field(discriminator="name")]
    store: StoreConfig

    def to_run_config(self) -> RunConfig:
        """Return this config without its `sweep`, `launcher` and `store` sections."""
        return RunConfig(**{name: getattr(self, name) for name in RunConfig.model_fields})

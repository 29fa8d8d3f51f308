"""The keys that a user's own config group files set. A default search space must not override them."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from pipeline.config.tree import flatten_tree

# Every other file is the user's, even one that was added to conf/ itself. A test compares this table with conf/.
BUILTIN_GROUP_CHOICES = {
    "augment": ("digits", "none", "photos"),
    "data": ("cifar10", "circles", "digits", "fashion_mnist", "images", "mnist", "npz", "table"),
    "experiment": ("cifar10_dense", "digits_tanh", "mnist_deep", "mnist_sigmoid"),
    "launcher": ("inline", "local", "slurm"),
    "model": ("dense", "table"),
    "optimizer": ("adam", "adamw", "muon", "rmsprop", "sgd"),
    "sweep": ("default", "table", "wide"),
}


def find_user_group_keys(group: str, choice: str, search_directories: list[Path]) -> Iterator[str]:
    """Yield the dotted keys set by the first `group`/`choice`.yaml in `search_directories`, and by its `defaults:`.

    Built-in and missing files yield nothing. The files are not validated, so Hydra must have composed them already.
    """
    candidate_paths = (directory / group / f"{choice}.yaml" for directory in search_directories)
    path = next(filter(Path.exists, candidate_paths), None)
    if not path or choice in BUILTIN_GROUP_CHOICES.get(group, ()):
        return
    text = path.read_text("utf-8")
    tree = yaml.safe_load(text) or {}
    for entry in tree.pop("defaults", []):
        # An entry is a mapping such as `override /model: mine`, or a path such as `dense@model`.
        references = entry.items() if isinstance(entry, dict) else [f"./{entry}".rpartition("/")[::2]]
        for group_text, choice_text in references:
            included_group = group_text.split()[-1].partition("@")[0].strip("./") or group
            included_choice = str(choice_text).partition("@")[0].removesuffix(".yaml")
            yield from find_user_group_keys(included_group, included_choice, search_directories)
    package = header[1] if (header := re.search(r"(?m)^#\s*@package\s+(\S+)", text)) else group
    yield from flatten_tree(tree, "" if package == "_global_" else f"{package}.")

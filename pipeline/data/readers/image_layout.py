"""Inferring which directory level of an image data set holds the classes, and which the train, val and test splits."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import InputError, format_truncated_list

_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_SPLIT_BY_SYNONYM = _SPLIT_BY_WORD | {
    "trainval": "train",
    "dev": "val",
    "eval": "test",
    "evaluation": "test",
    "holdout": "test",
}
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_AFFIX_PATTERN = "data(set)?|set|split|images?|imgs?|files"  # as in `testset`
_EXPECTED_LAYOUT = "Expected CLASS/image.png or train/CLASS/image.png."

# The lowercase subdirectory names of each top-level directory. "" stands for images directly in that directory.
type Subdirectories = dict[str, set[str]]


@dataclass(frozen=True)
class LabelledImage:
    """An image file with the class and split that its directories imply."""

    path: str  # relative to data.path
    class_name: str
    split_directory: str = ""  # empty if the data set has no split directories
    is_test: bool = False


def label_images(root: Path, paths: list[str], reader: int) -> tuple[list[LabelledImage], list[str]]:
    """Return the class and split of each of `paths`, relative to `root`, that has a class, and notes for the user.

    `reader` is data.reader; version 3 recognizes more layouts. Raise InputError if no training image has a class.
    """
    components = [path.split("/") for path in paths]
    if reader >= 3:
        components = _nest_top_level_classes(components)
    subdirectories = _collect_subdirectories(components)
    splits = _find_splits(subdirectories) if reader >= 3 else _find_splits_by_word(subdirectories)
    split_level, class_level = 0, 1
    if not splits and reader >= 3 and (splits := _find_splits_within_classes(subdirectories, components)):
        split_level, class_level = 1, 0

    images, skipped_entries = [], []
    for path, parts in zip(paths, components, strict=True):
        if not splits and len(parts) > 1:
            images.append(LabelledImage(path, parts[0]))
        elif len(parts) > 2 and (directory := parts[split_level]) in splits:
            images.append(LabelledImage(path, parts[class_level], directory, splits[directory] == "test"))
        else:
            skipped_entries.append("".join(path.partition("/")[:2]))
    if not images:
        raise InputError(f"The images in {root} are in no class directory. {_EXPECTED_LAYOUT}")
    if all(image.is_test for image in images):
        raise InputError(f"{root} has test images and no training images.")

    if reader >= 3:
        _require_shared_classes(root, images, splits)

    notes = _describe_splits(images) if splits else _describe_class_level(subdirectories)
    if skipped_entries:
        summary = format_truncated_list(sorted(set(skipped_entries)), 5)
        notes.append(f"Skipped {len(skipped_entries):,} image(s) outside any class directory: {summary}.")
    return images, notes


def _require_shared_classes(root: Path, images: list[LabelledImage], splits: dict[str, str]) -> None:
    """Raise InputError if the validation `images` have none of the training classes, as in `val/images/`."""
    classes = collections.defaultdict(set)
    for image in images:
        classes[splits.get(image.split_directory)].add(image.class_name.strip().casefold())
    if classes["val"] and classes["train"] and classes["val"].isdisjoint(classes["train"]):
        validation_classes = format_truncated_list(sorted(classes["val"]), 5)
        raise InputError(
            f"The validation images in {root} are in {validation_classes}, which is no training class. "
            "Move them into a directory per class, or give the training directory as data.path."
        )


def _collect_subdirectories(components: list[list[str]]) -> Subdirectories:
    """Return the first two directory levels of `components`, which holds each image's path split at "/"."""
    subdirectories = collections.defaultdict(set)
    for parts in components:
        if len(parts) > 1:
            subdirectories[parts[0]].add(parts[1].lower() if len(parts) > 2 else "")
    return subdirectories


def _nest_top_level_classes(components: list[list[str]]) -> list[list[str]]:
    """Return `components` with `cat/` beside `test/cat/` rewritten to `./cat/`, so that classes share one level."""
    subdirectories = _collect_subdirectories(components)
    splits = set(filter(_parse_split_name, subdirectories))
    class_names = {child for name in splits for child in subdirectories[name]}
    classes = {name for name in subdirectories.keys() - splits if name.lower() in class_names}
    return [[".", *parts] if parts[0] in classes else parts for parts in components]


def _parse_split_word(directory: str) -> str | None:
    """Return the split that a whole word of `directory` names, as in `seg_train` and `test set`."""
    return next(
        (_SPLIT_BY_WORD[word] for word in re.split(r"[\W_]", directory.lower()) if word in _SPLIT_BY_WORD), None
    )


def _parse_split_name(directory: str) -> str | None:
    """Return the split that `directory` names, also in `TrainData`, `val2024` and `holdout`; None for `trainer`."""
    words = (
        re.sub(f"^({_AFFIX_PATTERN})|({_AFFIX_PATTERN})$", "", word.lower())
        for word in _WORD_PATTERN.findall(directory)
    )
    synonyms = (_SPLIT_BY_SYNONYM[word] for word in words if word in _SPLIT_BY_SYNONYM)
    return _parse_split_word(directory) or next(synonyms, None)


def _find_splits_by_word(subdirectories: Subdirectories) -> dict[str, str]:
    """Return the split of each top-level directory that is named by a whole word, or {} if they are classes.

    A class may be called `train` too. It is a split if it has subdirectories, or if all its siblings are splits.
    """
    splits = {name: split for name in subdirectories if (split := _parse_split_word(name))}
    is_nested = any(split != "test" and any(subdirectories[name]) for name, split in splits.items())
    return splits if is_nested or len(splits) == len(subdirectories) else {}


def _find_splits(subdirectories: Subdirectories) -> dict[str, str]:
    """Return the split of each top-level directory that is one, or {} if they are classes."""
    splits = {name: split for name in subdirectories if (split := _parse_split_name(name))}
    class_names = {child for name in splits for child in subdirectories[name] if child}
    unrecognized = [name for name in subdirectories if name not in splits and subdirectories[name] & class_names]
    if len(unrecognized) > 1 and list(splits.values()) == ["train"]:  # the class `train/` beside `bus/` and `car/`
        return {}
    if "train" not in splits.values():  # as for `learn/` beside `test/`
        splits |= dict.fromkeys(unrecognized, "train")
    # One matching name is not enough: `BulletTrain/` may be a class that has subdirectories.
    has_sibling_splits = bool(class_names) and len(splits) + len(unrecognized) > 1 and {*splits.values()} != {"test"}
    are_all_splits = len(splits) == len(subdirectories) and "train" in splits.values()
    return splits if has_sibling_splits or are_all_splits or _find_splits_by_word(subdirectories) else {}


def _find_splits_within_classes(subdirectories: Subdirectories, components: list[list[str]]) -> dict[str, str]:
    """Return the split of each second-level directory in the layout CLASS/train/ and CLASS/test/, else {}."""
    names = {parts[1] for parts in components if len(parts) > 2}
    splits = {name: split for name in names if (split := _parse_split_name(name))}
    is_uniform = len(splits) == len(names) and all(map(all, subdirectories.values()))
    return splits if is_uniform and "train" in splits.values() else {}


def _describe_splits(images: list[LabelledImage]) -> list[str]:
    """Return a note with the number of `images` in each split directory."""
    counts = collections.Counter((image.split_directory, image.is_test) for image in images)
    descriptions = [
        f"{count:,} {'test' if is_test else 'training'} image(s) from {directory}/"
        for (directory, is_test), count in counts.items()
    ]
    return [f"Read {format_truncated_list(descriptions, 10)}."]


def _describe_class_level(subdirectories: Subdirectories) -> list[str]:
    """Return a note if the second level could be the classes as well as the first."""
    if len(subdirectories) < 2 or len(shared_names := set.intersection(*subdirectories.values()) - {""}) < 2:
        return []
    return [
        f"The classes are the top-level directories ({format_truncated_list(sorted(subdirectories), 5)}), "
        f"each of which has the subdirectories {format_truncated_list(sorted(shared_names), 5)}. "
        "If those are the classes, start each top-level name with train_, val_ or test_."
    ]

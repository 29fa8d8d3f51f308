"""Listing the image files below a directory, and reporting the entries that are skipped."""

import collections
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from pipeline.errors import InputError, format_truncated_list

# Pillow identifies these formats, but decodes them only through an external program or handler.
_EXTERNAL_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
# The file list determines data.sha256, so configs with data.reader < 3 keep their suffixes.
_READER_2_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm",
)  # fmt: skip
_MAX_PROBED_FILES = 20  # per unknown suffix; opening all of 70,000 annotation files would take seconds


@dataclass(frozen=True)
class ImageListing:
    """The entries below a directory, as sorted paths relative to it."""

    image_paths: list[str]
    other_files: list[str]
    hidden_entries: list[str]  # files and directories
    directories: list[str]

    def describe_skipped(self) -> list[str]:
        """Return notes that count the entries which are not in `image_paths`."""
        notes = []
        if self.other_files:
            suffix_counts = collections.Counter(_get_suffix(name) or "without extension" for name in self.other_files)
            summary = format_truncated_list(
                [f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common()], 10
            )
            notes.append(
                f"Skipped {len(self.other_files):,} file(s) that are not in a readable image format: {summary}."
            )
        if hidden := self.hidden_entries:
            notes.append(f"Skipped {len(hidden):,} hidden file(s) or directories: {format_truncated_list(hidden, 3)}.")
        if directories := self._find_imageless_directories():
            summary = format_truncated_list(directories, 20)
            notes.append(f"Found no readable image in {len(directories):,} directory(ies): {summary}.")
        return notes

    def _find_imageless_directories(self) -> list[str]:
        """Return the outermost directories that contain no image at any depth."""
        parents = {name.rpartition("/")[0] for name in self.image_paths}
        populated = {str(ancestor) for parent in parents for ancestor in (Path(parent), *Path(parent).parents)}
        return [name for name in self.directories if name not in populated and str(Path(name).parent) in populated]


@functools.cache
def _list_image_suffixes() -> tuple[str, ...]:
    """Return the suffixes of the readable formats. The first call imports all of Pillow's plugins."""
    return tuple(
        suffix
        for suffix, name in Image.registered_extensions().items()
        if name in Image.OPEN and name not in _EXTERNAL_FORMATS
    )


def list_images(root: Path, reader: int) -> ImageListing:
    """List the entries below `root`. Raise InputError if it is not a directory or has no image.

    If `reader` (data.reader) is 3 or more, a file counts if Pillow knows its suffix or its content; else by suffix.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a directory of images.")
    file_paths, hidden_entries, directories = [], [], []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        prefix = "" if directory == str(root) else f"{Path(directory).relative_to(root)}/"
        hidden_names = {name for name in subdirectories if name.startswith((".", "__MACOSX"))}
        subdirectories[:] = [name for name in subdirectories if name not in hidden_names]
        directories += [prefix + name for name in subdirectories]
        hidden_entries += [prefix + name for name in (*hidden_names, *(name for name in names if name[0] == "."))]
        file_paths += [prefix + name for name in names if name[0] != "."]
    file_paths.sort()
    suffixes = _list_image_suffixes() if reader >= 3 else _READER_2_SUFFIXES
    unrecognized_paths = [path for path in file_paths if not path.lower().endswith(suffixes)]
    skipped_paths = set(unrecognized_paths) - (_identify_images(root, unrecognized_paths) if reader >= 3 else set())
    image_paths = [path for path in file_paths if path not in skipped_paths]
    listing = ImageListing(image_paths, sorted(skipped_paths), sorted(hidden_entries), sorted(directories))
    if not image_paths:
        raise InputError(" ".join([f"{root} holds no images.", *listing.describe_skipped()]))
    return listing


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of an image format, or content that Pillow identifies as one."""
    if path.name.lower().endswith(_list_image_suffixes()):
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path) as image:
            return image.format not in _EXTERNAL_FORMATS
    except Image.DecompressionBombError:
        return True
    except OSError, SyntaxError, ValueError:
        return False


def _identify_images(root: Path, names: list[str]) -> set[str]:
    """Return the files among `names`, relative to `root`, whose content is an image, such as `subject01.happy`.

    All files with one suffix are skipped unopened if a sample of them has no image.
    """
    names_by_suffix = collections.defaultdict(list)
    for name in names:
        names_by_suffix[_get_suffix(name)].append(name)
    return {
        name
        for group in names_by_suffix.values()
        if any(is_image_file(root / name) for name in group[:: 1 + len(group) // _MAX_PROBED_FILES])
        for name in group
        if is_image_file(root / name)
    }


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 - a Path per file is several times slower

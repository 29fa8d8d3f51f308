"""Applying the `data` keys that name a table's columns: target, drop, types, formats, group, time and weight."""

from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.config.schema import TableDataConfig
from pipeline.data import identifiers, type_inference
from pipeline.data.readers.table_file import TableFile
from pipeline.errors import InputError, format_truncated_list, suggest_name
from pipeline.serving import cells
from pipeline.serving.columns import Column


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that the config assigns a role, by their names in the file. None means that the key is unset."""

    targets: list[str]
    group: str | None
    time: str | None
    weight: str | None
    dropped: list[str]
    explicitly_typed: set[str]  # by data.types, data.formats or the file's schema; never excluded automatically


def resolve_column_names(column_names: list[str], references: Iterable[str], config_key: str) -> list[str]:
    """Return the entry of `column_names` for each of `references`: a case-insensitive name, or else an index.

    Raise an InputError that starts with `config_key` if a reference matches no column.
    """
    name_by_key = {cells.normalize_column_name(name): name for name in column_names}

    def resolve_reference(reference: str) -> str:
        if name := name_by_key.get(cells.normalize_column_name(reference)):
            return name
        if reference.removeprefix("-").isdigit() and -len(column_names) <= int(reference) < len(column_names):
            return column_names[int(reference)]
        raise InputError(
            f"{config_key}: there is no column {reference}.{suggest_name(reference, column_names)} "
            f"The columns are: {format_truncated_list(column_names, 40)}."
        )

    return list(map(resolve_reference, references))


def infer_head_types(table_file: TableFile, data: TableDataConfig, decimal: str) -> tuple[dict[str, Column], str]:
    """Return the column types inferred from `table_file.head`, with `data.formats` applied, and the decimal mark.

    `decimal` is "point", "comma", or "auto" to infer it.
    """
    formatted_names = resolve_column_names(table_file.column_names, data.formats, "data.formats")
    formats = dict(zip(formatted_names, data.formats.values(), strict=True))
    head, separator = table_file.head, table_file.separator
    # A formatted cell such as 03.2020 is no evidence for the decimal mark.
    columns, decimal = type_inference.infer_column_types(
        head.drop(columns=list(formats)), separator, decimal, reader_version=data.reader
    )
    if formats:
        formatted_columns, _ = type_inference.infer_column_types(head[list(formats)], separator, decimal)
        columns |= {name: type_inference.apply_time_format(formatted_columns[name], formats[name]) for name in formats}
    return columns, decimal


def assign_roles(
    table_file: TableFile, inferred_columns: dict[str, Column], data: TableDataConfig
) -> tuple[ColumnRoles, dict[str, Column]]:
    """Return the roles that `data` assigns, and the `inferred_columns` to be read, with type overrides applied.

    Raise InputError if a key names no column, contradicts another key, or names a column of an unsuitable type.
    """
    if not data.target:
        raise InputError(
            "name the column to predict with data.target. "
            f"The columns are: {format_truncated_list(table_file.column_names, 40)}."
        )
    names = _trim_empty_columns(table_file)
    targets = list(dict.fromkeys(resolve_column_names(names, data.target, "data.target")))
    dropped = resolve_column_names(names, data.drop, "data.drop")
    types = dict(zip(resolve_column_names(names, data.types, "data.types"), data.types.values(), strict=True))
    references = {"data.group": data.group, "data.time": data.time, "data.weight": data.weight}
    group, time, weight = (name and resolve_column_names(names, [name], key)[0] for key, name in references.items())
    if dropped_targets := set(targets) & set(dropped):
        raise InputError(f"{dropped_targets.pop()} is named in both data.target and data.drop.")
    formatted_names = set(resolve_column_names(table_file.column_names, data.formats, "data.formats"))
    for name in formatted_names & types.keys():
        if types[name] == "category" or (types[name] == "number" and inferred_columns[name].kind == "date"):
            raise InputError(f"data.types.{name}={types[name]} contradicts data.formats.{name}. Remove one.")
    feature_names = [name for name in names if name not in (*targets, group, time, weight, *formatted_names)]
    if table_file.has_types and data.reader > 2:  # the same rules as for a DataFrame passed as `data=`
        category_names = [name for name in feature_names if type_inference.is_digit_code(table_file.head[name])]
        candidates = feature_names if data.task == "regression" or len(targets) > 1 else [*feature_names, *targets]
        category_names += table_file.categorical_columns.intersection(candidates)
        types = {name: types.get(name, "category") for name in (*types, *category_names)}
    id_names = {
        name for name in feature_names if identifiers.is_id_column(inferred_columns[name], table_file.head[name])
    }
    skipped_names = set(dropped) - {group, time, weight}
    columns = {}
    for name in names:
        column = inferred_columns[name]
        if name in types:
            column = type_inference.apply_type_override(column, types[name])
        elif name == group:
            column = column.replace_fields(kind="category")
        elif name in id_names:
            column = Column(name=name, kind="category")
        if name not in skipped_names:
            columns[name] = column.replace_fields(
                aliases=table_file.column_aliases.get(name, []), units_row_text=table_file.units.get(name)
            )
    roles = ColumnRoles(targets, group, time, weight, dropped, set(types) | (formatted_names - {group, time}))
    _validate_role_types(roles, columns)
    return roles, columns


def _trim_empty_columns(table_file: TableFile) -> list[str]:
    """Return the column names without the unnamed, empty columns that spreadsheets append, so that -1 skips them."""
    names = table_file.column_names
    while (
        len(names) > 1
        and names[-1] == str(len(names) - 1)
        and (cells.normalize_text(table_file.head[names[-1]]) == "").all()
    ):
        names = names[:-1]
    return names


def _validate_role_types(roles: ColumnRoles, columns: dict[str, Column]) -> None:
    """Raise InputError if the weight, time or target column in `columns` has a type that its role does not allow."""
    if roles.weight and (columns[roles.weight].kind != "number" or roles.weight in roles.targets):
        raise InputError(f"data.weight={roles.weight} must be a column of numbers, and not the target.")
    if roles.time and columns[roles.time].kind == "category":
        raise InputError(f"data.time={roles.time} holds neither dates nor numbers.")
    for name in roles.targets:
        if columns[name].kind == "date":
            raise InputError(f"the target {name} holds dates. To use them as classes, set data.types.{name}=category.")

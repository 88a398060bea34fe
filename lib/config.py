"""Loading a YAML file and key=value overrides into a checked, typed config."""

import argparse
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .errors import BadFile, UserError, require
from .files import read_text

Schema = TypeVar("Schema")


@dataclasses.dataclass(frozen=True)
class Rule:
    """In a key's annotation: what its value, or each item of its list, must be."""

    holds: Callable[[Any], bool]
    must_be: str


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


POSITIVE = Rule(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
Count = Annotated[int, POSITIVE]
Natural = Annotated[int, NOT_NEGATIVE]
Positive = Annotated[float, POSITIVE]
Weight = Annotated[float, NOT_NEGATIVE]
Share = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
FREE = "free"  # in a key's annotation: a resumed run may change it


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, so a folder called 010 is not 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is given twice")
        mapping = super().construct_mapping(node, deep)
        return {key: value for key, value in mapping.items() if value is not None}


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _TextLoader.construct_yaml_str)


def _literal(value: Any) -> Any:
    """Escapes what OmegaConf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _from_home(value: Any) -> Any:
    """A shell leaves the ~ in key=~/folder alone, and so does YAML."""
    if isinstance(value, list):
        return [_from_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value


def _hint(schema: Any, key: str) -> Any:
    """The type of a dotted key."""
    for name in key.split("."):
        hints = get_type_hints(schema) if dataclasses.is_dataclass(schema) else {}
        if name not in hints:
            close = difflib.get_close_matches(name, hints, n=1)
            raise UserError(f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
        schema = hints[name]
    return schema


def _flatten(schema: type, values: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if dataclasses.is_dataclass(_hint(schema, key)):
            require(isinstance(value, dict), f"{key} is a section of keys, not a value")
            yield from _flatten(schema, value, f"{key}.")
        else:
            yield key, value


def _parse_override(schema: type, override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals, f"{override} is not of the form key=value")
    if get_origin(_hint(schema, key)) is list and text.startswith("["):
        try:
            return key, _literal(yaml.load(text, _TextLoader))
        except yaml.YAMLError:
            raise UserError(f"{key}: {text} is not a list") from None
    return key, _literal(text)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, tuple]]:
    """Each key's dotted name, value and annotations."""
    for name, hint in get_type_hints(type(section), include_extras=True).items():
        value = getattr(section, name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value, getattr(hint, "__metadata__", ())


def read_config(schema: type[Schema], path: Path | str, overrides: Sequence[str] = ()) -> Schema:
    try:
        values = yaml.load(read_text(path), _TextLoader)
    except yaml.YAMLError as error:
        raise BadFile(path, f"is not valid YAML: {error}") from None
    require(isinstance(values, dict), f"{path} holds no config keys")

    merged = OmegaConf.structured(schema)
    settings = [*_flatten(schema, values), *(_parse_override(schema, text) for text in overrides)]
    for key, value in settings:
        if get_origin(_hint(schema, key)) is list and not isinstance(value, list):
            value = [value] if value else []
        try:
            OmegaConf.update(merged, key, _from_home(value))
        except OmegaConfBaseException as error:
            raise UserError(f"{key}: {str(error).splitlines()[0]}") from None
    try:
        config: Any = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None

    for key, value, notes in walk(config):
        for rule in (note for note in notes if isinstance(note, Rule)):
            items = value if isinstance(value, list) else [value]
            require(all(map(rule.holds, items)), f"{key} must be {rule.must_be}, not {value!r}")
    config.check()
    return config


def load_config(schema: type[Schema], docstring: str | None) -> Schema:
    """The config that the command line names."""
    parser = make_parser(docstring)
    parser.add_argument("--config_path", required=True)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    args = parser.parse_intermixed_args()
    return read_config(schema, args.config_path, args.overrides)


def to_yaml(config: Any) -> str:
    values = _literal(dataclasses.asdict(config))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def make_parser(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=docstring, formatter_class=_Help)

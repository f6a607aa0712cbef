"""The base class of settings. Each field is also a flag and a config key, and its docstring is the flag's help."""

import contextlib
import enum
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args, get_origin

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from leo.checks import UsageError, resolve_name
from leo.envs import Task
from leo.settings.names import describe_unknown_name, get_current_name

INT32_LIMIT = 2**31  # counters and indices are int32 on the device
Count = Annotated[int, Field(ge=1, lt=INT32_LIMIT)]
Whole = Annotated[int, Field(ge=0, lt=INT32_LIMIT)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Idle = Iterator[tuple[str, str]]  # the name of each setting that can have no effect, and the reason


class Section(enum.Enum):
    """A heading of `--help`. A field takes the one in its `Annotated` type, or else its class's `help_section`."""

    RUN = "run"
    ENVIRONMENT = "environment"
    NETWORK = "network"
    OPTIMIZER = "optimizer"
    OBJECTIVE = "objective"
    EXPLORATION = "exploration"
    REPLAY = "replay"
    OTHER = "other"


def one_of(kind: str, *options: str) -> AfterValidator:
    """Restricts a string setting to `options`, in any letter case. `kind` names the setting in errors."""
    return AfterValidator(lambda name: resolve_name(kind, name, options))


class Options(BaseModel):
    """An immutable, validated group of settings. A recipe's settings inherit from several groups.

    A setting has the default of the part that it configures. Presets override the defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    help_section: ClassVar[Section]

    def __init__(self, **values: Any) -> None:
        self.check_names(flatten_dict(values))
        try:
            super().__init__(**values)
        except ValidationError as report:
            raise UsageError("\n".join(map(self._format_validation_error, report.errors()))) from None

    def __hash__(self) -> int:
        """Settings are static arguments of `jit`, and pydantic's own hash fails on a dict such as `env_args`."""
        return hash(frozenset(flatten_dict(dict(self)).items()))

    if not TYPE_CHECKING:  # a type checker would accept every attribute

        def __getattr__(self, name: str) -> Any:
            if (current := get_current_name(name, type(self).model_fields)) != name:
                raise AttributeError(f"The setting {name} was renamed to {current}.")
            return super().__getattr__(name)

    @field_validator("*", mode="before")
    @classmethod
    def _convert_field(cls, value: Any, info: ValidationInfo) -> Any:
        return cls.convert_value(str(info.field_name), value)

    @classmethod
    def get_fields(cls) -> dict[str, FieldInfo]:
        """Every setting by its dotted name, with groups such as `teacher` expanded."""
        fields = {}
        for name, field in cls.model_fields.items():
            group = cls.get_group(name)
            fields |= {f"{name}.{key}": inner for key, inner in group.get_fields().items()} if group else {name: field}
        return fields

    @classmethod
    def get_group(cls, name: str) -> type["Options"] | None:
        """The class of the nested group `name`, or None if `name` is not a group."""
        annotation = cls.model_fields[name].annotation if name in cls.model_fields else None
        return annotation if isinstance(annotation, type) and issubclass(annotation, Options) else None

    @classmethod
    def get_section(cls, name: str) -> Section:
        """The section of the setting with the dotted `name`."""
        name, _, rest = name.partition(".")
        if group := cls.get_group(name):
            return group.get_section(rest)
        for base in reversed(cls.__mro__):  # the class that first declares the field decides
            if issubclass(base, Options) and name in base.model_fields:
                marked = (item for item in base.model_fields[name].metadata if isinstance(item, Section))
                return next(marked, vars(base).get("help_section", Section.OTHER))
        raise KeyError(name)

    @classmethod
    def get_types(cls, name: str) -> set[Any]:
        """The types that the setting with the dotted `name` accepts, without parameters. Empty if it is unknown."""
        name, _, rest = name.partition(".")
        if rest and (group := cls.get_group(name)):
            return group.get_types(rest)
        return _unwrap_types(cls.model_fields[name].annotation) if name in cls.model_fields and not rest else set()

    @classmethod
    def is_dict_entry(cls, name: str) -> bool:
        """Whether the dotted `name` is a key of a dict setting, as `env_args.size` is."""
        parts = name.split(".")
        return any(cls.get_types(".".join(parts[:end])) & {dict, Mapping} for end in range(1, len(parts)))

    @classmethod
    def takes_list(cls, name: str) -> bool:
        """Whether one value of the setting with the dotted `name` is itself a sequence."""
        return bool(cls.get_types(name) & {tuple, list})

    @classmethod
    def is_sweep(cls, name: str, value: Any) -> bool:
        """Whether `value` lists several values of the setting `name`. In `env_args`, a tuple is one value."""
        if isinstance(value, tuple) and cls.is_dict_entry(name):
            return False
        is_sequence = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
        return is_sequence and not cls.takes_list(name)

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        """Raise `UsageError`, with a suggestion, for each dotted name that is not a setting."""
        if unknown := [name for name in names if not (cls.get_types(name) or cls.is_dict_entry(name))]:
            raise UsageError("\n".join(describe_unknown_name(name, cls.get_fields()) for name in unknown))

    @classmethod
    def convert_value(cls, name: str, value: Any) -> Any:
        """Convert NumPy scalars, `"none"` for an optional setting, and numeric strings such as `"1e6"`."""
        accepted = cls.get_types(name)
        is_numeric = bool(accepted) and accepted <= {int, float, types.NoneType}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool) and is_numeric:
            raise UsageError(f"{name} should be a number, but is {value}.")
        if isinstance(value, str) and types.NoneType in accepted and value.lower() in ("none", "null"):
            return None
        if isinstance(value, str) and is_numeric:
            for number_type in (int, float):
                with contextlib.suppress(ValueError):
                    return number_type(value)
        return value

    @classmethod
    def parse_value(cls, name: str, value: Any) -> Any:
        """Convert a flag's or a config key's `value` to the type of the setting `name`.

        An invalid value is returned as it is, for the constructor to report.
        """
        value = cls.convert_value(name, value)
        if field := cls.get_fields().get(name):
            with contextlib.suppress(ValidationError):
                return TypeAdapter(field.rebuild_annotation()).validate_python(value)
        return value

    def idle(self, task: Task, run: Any) -> Idle:
        """Yield the settings that can have no effect. A run raises `UsageError` if the user changed one of them.

        Args:
            task: The run's task.
            run: The run's complete settings, which differ from `self` in a nested group.
        """
        for name, group in self:
            if isinstance(group, Options):
                yield from ((f"{name}.{setting}", reason) for setting, reason in group.idle(task, run))

    @classmethod
    def _format_validation_error(cls, error: Mapping[str, Any]) -> str:
        name = ".".join(map(str, error["loc"]))
        if error["type"] == "value_error":
            return (f"In {name}: " if cls.get_group(name) else "") + error["msg"].removeprefix("Value error, ")
        return f"{name} {error['msg'].removeprefix('Input ')}, but is {error['input']!r}."


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested dicts. Later `layers` take precedence."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            previous = merged[name] if isinstance(merged.get(name), Mapping) else {}
            merged[name] = merge(previous, value) if isinstance(value, Mapping) else value
    return merged


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one dict with dotted names, each of which starts with `prefix`."""
    flattened = {}
    for name, value in values.items():
        is_group = isinstance(value, Mapping | Options)
        flattened |= flatten_dict(dict(value), f"{prefix}{name}.") if is_group else {f"{prefix}{name}": value}
    return flattened


def unflatten_key(name: str, value: Any) -> dict[str, Any]:
    """The nested dict that has `value` at the dotted `name`."""
    group, dot, rest = name.partition(".")
    return {group: unflatten_key(rest, value) if dot else value}


def unflatten_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_dict`."""
    return merge(*(unflatten_key(name, value) for name, value in values.items()))


def _unwrap_types(annotation: Any) -> set[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _unwrap_types(arguments[0])
    if origin is types.UnionType:
        return set().union(*map(_unwrap_types, arguments))
    return set(map(type, arguments)) if origin is Literal else {origin or annotation}

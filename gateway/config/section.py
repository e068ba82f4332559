"""What every section of the config file has in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, model_validator

from policies.errors import InputError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known = cls.written_keys()
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @classmethod
    def written_keys(cls) -> tuple[str, ...]:
        return tuple(field.alias or name for name, field in cls.model_fields.items())


@contextmanager
def as_value_error() -> Iterator[None]:
    """For validators: pydantic collects a ValueError with its place, but stops at any other error."""
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None

"""What every section of the config shares: frozen, no unknown keys, forgiving about spelling."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class SettingError(ValueError):
    """A validator's complaint about a place below the field that it checks, so the line is exact."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class Section(BaseModel):
    """`prompt-tokens` means `prompt_tokens`, and a key with nothing after it is left at its default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        tidy = {}
        for key, value in data.items():
            name = str(key).strip().lower().replace("-", "_")
            if name in tidy:
                raise SettingError(f'"{key}" is given twice. Keep one.', key)
            tidy[name] = value
        return {
            name: value for name, value in tidy.items() if value is not None or name not in cls.model_fields
        }


def as_list(value: Any) -> Any:
    """Lets one value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]

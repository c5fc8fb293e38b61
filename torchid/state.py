"""What a saved file holds of an object: its state, under documented names."""

import dataclasses
from typing import Any, Self


class Storable:
    """A class that `torchid.save` takes. A dataclass's state is the fields of its constructor."""

    def _state(self) -> dict[str, Any]:
        """The values to save, by their documented names."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.init}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of `_state`. An older file lacks the names that were added since."""
        return cls(**state)

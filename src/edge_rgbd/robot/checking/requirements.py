"""Read the requirements that a model must meet from a TOML file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from edge_rgbd.errors import InputError
from edge_rgbd.files import read_text, wrap_parse_errors

# Under this name, the limit on wrong labels applies to crops that are not attacked.
CLEAN = "clean"

_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class ThreatLimit(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A limit on the share of wrong labels under a threat, which holds up to some strength.

    Attributes:
        share: The largest share of the attacked crops that may get a wrong label accepted.
        up_to: The budget in grey levels, or a patch's side as a share of the crop's. None means the strongest tried.
    """

    share: _Share
    up_to: _Positive | None = None


class Requirements(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a model must achieve. Shares are from 0 to 1, and what is left out is not required.

    Attributes:
        min_recall: The least recall in each result of `score`.
        min_precision: The least precision in each result of `score`.
        max_clean_rejected: The largest share of crops that may be rejected without an attack.
        max_unknown_accepted: The largest share of unknown objects that may be accepted without an attack.
        max_wrong_accepted: The limit on wrong labels, for `clean` and for each threat that `evaluate --threat` names.
        parity: Whether the file must pass the parity check.
        max_p99_ms: The limit on the 99th percentile of the time to classify one crop, in milliseconds.
    """

    min_recall: _Share | None = None
    min_precision: _Share | None = None
    max_clean_rejected: _Share | None = None
    max_unknown_accepted: _Share | None = None
    max_wrong_accepted: dict[str, _Share | ThreatLimit] = {}
    parity: bool = False
    max_p99_ms: _Positive | None = None

    @classmethod
    def from_file(cls, path: str | Path) -> "Requirements":
        """Read a TOML file. Case is ignored in it, and hyphens and underscores in a key mean the same.

        Raises:
            InputError: If the file is not TOML, has an unknown key or an invalid value, or requires nothing.
        """
        with wrap_parse_errors(path):
            fields = _normalise_keys(msgspec.toml.decode(read_text(Path(path), "a settings file").lower()))
            requirements = msgspec.convert(fields, cls, strict=False)
        if misplaced := set(requirements.max_wrong_accepted) & set(cls.__struct_fields__):
            raise InputError(f"{path}: move {min(misplaced)} above the line [max_wrong_accepted]")
        if requirements == cls():
            raise InputError(f"{path}: it states no requirement; the keys are {', '.join(cls.__struct_fields__)}")
        return requirements

    @property
    def threats(self) -> dict[str, ThreatLimit]:
        """The limits of `max_wrong_accepted`, by the names that `evaluate` gives the threats."""
        return {
            name.replace("_", "-").replace("colour", "color"): x if isinstance(x, ThreatLimit) else ThreatLimit(share=x)
            for name, x in self.max_wrong_accepted.items()
        }


def _normalise_keys(value: Any) -> Any:
    return {key.replace("-", "_"): _normalise_keys(x) for key, x in value.items()} if isinstance(value, dict) else value

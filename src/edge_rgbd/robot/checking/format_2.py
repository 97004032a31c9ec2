"""Convert the result files of the release with format 2, which have no `kind`."""

from typing import Any

# For each kind, a key that no other result of that release has.
_KIND_BY_KEY = {"recall": "score", "self_checks": "evaluate", "sets": "parity", "stage_crop": "bench"}


def upgrade_result(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object with its `kind`, which is None unless `check` reads such results.

    The reports of `export` and `teach` are reduced to their parity result.
    """
    if isinstance(fields.get("parity"), dict):
        fields = fields["parity"]
    kinds = (kind for key, kind in _KIND_BY_KEY.items() if key in fields and "model_sha256" in fields)
    return fields | {"kind": next(kinds, None)}

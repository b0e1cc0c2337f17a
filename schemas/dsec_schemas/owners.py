"""The user and group ids that a layer's files can have."""

MAX_ID = 524_286
_FIRST_SPARE = 500_000


def inside_id(owner: int) -> int:
    """An id that a sandbox has. A larger one always becomes the same one, so that layers agree."""
    return owner if 0 <= owner <= MAX_ID else _FIRST_SPARE + owner % (MAX_ID + 1 - _FIRST_SPARE)

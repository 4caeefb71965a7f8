"""The keys that users' programs read, in public_keys.txt. A line may be added there, and never changed."""

from pathlib import Path

PINNED = Path(__file__).with_name("public_keys.txt").read_text().splitlines()


def pinned(name, found):
    """Returns `found`, once its keys are seen to be those listed under `name`."""
    expected = {key for owner, _, key in (line.rpartition(" ") for line in PINNED) if owner == name}
    assert set(found) == expected, "\n".join(f"{name} {key}" for key in set(found) ^ expected)
    return found

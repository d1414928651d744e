"""The untyped reply that the front ends still read."""

from typing import Any

Record = dict[str, Any]

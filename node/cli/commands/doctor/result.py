"""The result of one of the doctor's checks."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """What one check found, and how to fix it if it is a warning or a problem."""

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def warning(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "warning", detail, fix)


def problem(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "problem", detail, fix)

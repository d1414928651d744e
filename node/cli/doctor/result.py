"""What a check found."""

from typing import Literal

from attrs import frozen


@frozen
class Finding:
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

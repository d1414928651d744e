"""Functions that the tests sell with `typed = true`."""

from __future__ import annotations

import dataclasses
import datetime
import enum
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import pydantic


def repeat(
    text: Annotated[str, "The text to repeat."],
    task,
    times: Annotated[int, {"minimum": 1}] = 1,
    cost: int | None = None,
    extra: Path | None = None,
):
    if text == "fail":
        raise RuntimeError
    if cost is not None:
        task.charge(cost)
    return text * times + (extra.read_text() if extra else "")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float
    colour: Colour = Colour.RED


class Options(TypedDict, total=False):
    day: datetime.date


class Inner(pydantic.BaseModel):
    n: int = pydantic.Field(ge=0)


class Model(pydantic.BaseModel):
    inner: Inner


async def every_kind(
    points: list[Point],
    pair: tuple[int, str],
    options: Options,
    model: Model,
    files: list[Path],
    mode: Literal["a", "b"] = "a",
    either: int | str = 0,
    count: Annotated[int, pydantic.Field(le=9, description="How many.")] = 1,
    guessed=1.5,
):
    yield repr((points, pair, options, model, [file.name for file in files], mode, either, guessed))

"""The types of numeric options."""

import math
import re
from typing import Any

import click


class Integer(click.IntRange):
    """A whole number within optional bounds. A script that computes it may print it as 4096.0."""

    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        value = re.sub(r"\.0+$", "", str(value))
        return super().convert(value, param, ctx)


class Number(click.FloatRange):
    """A number within bounds. NaN is refused, since it would pass every comparison with a bound."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a valid number.", param, ctx)
        return number

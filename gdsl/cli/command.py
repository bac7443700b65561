"""Commands whose help shows no type beside a flag, since it takes no value."""

from __future__ import annotations

from typing import Any

import typer.core


def _without_flag_types(parameters: list[Any]) -> list[Any]:
    for flag in (x for x in parameters if getattr(x, "is_flag", False)):
        flag.metavar = ""
    return parameters


class Command(typer.core.TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


class Group(typer.core.TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))

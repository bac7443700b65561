"""Small widgets, and the polling that keeps a page in step with the workspace."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from nicegui import ui

from gdsl.studio.review import LIMITS

ACCENT = "#4f46e5"
_POLL_SECONDS = 0.08
_DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
_STYLES = {
    "main": "unelevated",
    "plain": "outline color=blue-grey-8",
    "link": "flat dense",
    "icon": "flat dense round size=sm color=blue-grey-6",
}


@dataclasses.dataclass
class View:
    state: Callable[[], Any]
    show: Callable[[Any], None]
    shown: Any

    @contextlib.contextmanager
    def typing(self) -> Iterator[None]:
        """For a change that the page already shows: redrawing would take the cursor away."""
        was_current = self.state() == self.shown
        yield
        if was_current:
            self.shown = self.state()


class Views:
    """Parts of one page, each shown again whenever its `state()` differs."""

    def __init__(self) -> None:
        self._views: list[View] = []
        ui.timer(_POLL_SECONDS, self.refresh)

    def watch(self, state: Callable[[], Any], show: Callable[[Any], None]) -> View:
        self._views.append(view := View(state, show, state()))
        show(view.shown)
        return view

    def redrawn(self, state: Callable[[], Any], draw: Callable[[Any], None]) -> View:
        """`draw` replaces all that is in the enclosing element."""
        holder = ui.context.slot.parent

        def show(value: Any) -> None:
            with holder.clear():
                draw(value)

        return self.watch(state, show)

    async def refresh(self) -> None:
        changed = False
        for view in self._views:
            if (state := view.state()) != view.shown:
                view.shown, changed = state, True
                view.show(state)
        if changed:
            # Go at the browser's pace, or a slow one falls ever further behind.
            with contextlib.suppress(TimeoutError):
                await ui.run_javascript(_DRAWN, timeout=10)
            await asyncio.sleep(_POLL_SECONDS)


def box(classes: str, tag: str = "div") -> ui.element:
    return ui.element(tag).classes(classes)


def text(words: str, classes: str = "", tag: str = "div") -> ui.label:
    label = ui.label(words).classes(classes)
    label.tag = tag
    return label


def heading(title: str, about: str = "") -> ui.element:
    with box("heading") as row:
        text(title, tag="h2")
        text(about, "faint grow")
    return row


def message(words: str, good: bool = False) -> ui.element:
    with box("message good" if good else "message bad") as row:
        ui.icon("check_circle" if good else "error")
        text(words, "grow").props(f"role={'status' if good else 'alert'}")
    return row


def button(
    label: str, act: Callable[[], Any] | None, icon: str | None = None, style: str = "plain"
) -> ui.button:
    made = ui.button("" if style == "icon" else label, on_click=act, icon=icon)
    made.props(f"no-caps no-wrap {_STYLES[style]}")
    if style == "icon":
        made.props["aria-label"] = made.props["title"] = label
    return made


def choice(label: str, is_chosen: bool, act: Callable[[], Any]) -> ui.element:
    made = text(label, "choice", "button").on("click", act)
    made.props["aria-pressed"] = str(is_chosen).lower()
    return made


def number(name: str, value: float | None, changed: Callable[..., Any]) -> ui.number:
    """Calls `changed(name=value)`. `review` says whether that is in range."""
    label, _, _, whole = LIMITS[name]
    field = ui.number(label, value=value, on_change=lambda event: changed(**{name: event.value}))
    field.props["step"] = 1 if whole else "any"
    return field.props("dense outlined stack-label")


def bar(share: float, classes: str = "") -> ui.element:
    return box(f"fill {classes}").style(f"width: {share:.2%}")


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


def ms_text(ms: float) -> str:
    return f"{ms:.2f} ms" if ms < 10 else f"{ms:,.0f} ms"

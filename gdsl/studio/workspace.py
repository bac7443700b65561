"""The state that every open page shows, and the jobs that change it. It runs no user code."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from gdsl.studio import editors, review, script
from gdsl.studio.editors import Failure, Problem
from gdsl.studio.project import (
    KINDS,
    PRESETS,
    ROLES,
    Data,
    Facts,
    Layer,
    Project,
    Upload,
    from_preset,
)
from gdsl.studio.runs import Compiled, Run, Verdict, layer_title
from gdsl.studio.worker import Event, JobError, Worker

UPLOAD_LIMIT = 100_000_000  # bytes in a file


class Workspace:
    """`folder` is private, and holds the uploads and the script that is running."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.worker = folder, Worker(folder)
        self.project = from_preset("Your own", Data())
        self.replaced: list[Project] = []  # with code of the user's, the latest last
        self.runs: list[Run] = []
        self.verdicts: dict[int, Verdict] = {}
        self.compiled: Compiled | None = None
        self.error = ""  # why the last job failed, where no other place says so
        self.tasks: dict[asyncio.Task[None], str] = {}  # with what each does; the first is running
        self._loaded: dict[Data, Facts | str] = {}  # or why not
        self._turn, self._numbers = asyncio.Lock(), itertools.count(1)

    @property
    def facts(self) -> Facts | None:
        found = self._loaded.get(self.project.data)
        return found if isinstance(found, Facts) else None

    @property
    def data_error(self) -> str | None:
        found = self._loaded.get(self.project.data)
        return found if isinstance(found, str) else None

    @property
    def is_training(self) -> bool:
        return any(run.state == "running" for run in self.runs)

    def verdict(self, layer: Layer) -> Verdict | None:
        found = self.verdicts.get(layer.id)
        return found if found and found.of == self.project.up_to(layer.id) else None

    def set_data(self, **changes: Any) -> None:
        data = dataclasses.replace(self.project.data, **changes)
        self.edit(dataclasses.replace(self.project, data=data))

    def edit(self, project: Project) -> None:
        before, self.project, self.error = self.project, project, ""
        if project.data != before.data:
            self.load()

    def take(self, project: Project) -> None:
        """A change that could lose the user's code, and can then be undone."""
        kept = [*project.layers, *(x for layers, _ in PRESETS.values() for x in layers)]
        if any(x.kind == "custom" and x not in kept for x in self.project.layers):
            self.replaced.append(self.project)
        self.edit(project)

    def undo(self) -> None:
        """Code that this discards in turn goes to the back of the queue."""
        if self.replaced:
            *earlier, latest = self.replaced
            self.replaced = []
            self.take(dataclasses.replace(latest, data=self.project.data))
            self.replaced += earlier

    def keep_upload(self, role: str, name: str, content: bytes) -> None:
        """Of the browser's name for the file, only a plain suffix reaches the disk."""
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(content)
        suffix = re.search(r"(\.[a-z0-9]{1,8}){0,2}\Z", name.lower()[-30:])
        self.set_upload(role, Upload(name[:200], role + (suffix[0] if suffix else ""), file.name))

    def set_upload(self, role: str, upload: Upload | None) -> None:
        files = dict(zip(ROLES, self.project.data.files)) | {role: upload}
        self.set_data(files=tuple(files.values()))

    def load(self) -> None:
        async def job() -> None:
            with contextlib.suppress(Failure):  # `data_error` tells
                await self._facts(self.project.data)

        if not self.facts:
            self._loaded.pop(self.project.data, None)
            self._submit("Loading the data", job)

    def train(self) -> Run:
        run = Run(next(self._numbers), self.project)
        self.runs.append(run)

        def ended(task: asyncio.Task[None]) -> None:
            run.state = "finished" if run.result else "stopped" if task.cancelled() else "failed"
            if run.result:
                self._compile_first(run.project)

        job = functools.partial(self._train, run)
        self._submit(f"Training run {run.number}", job).add_done_callback(ended)
        return run

    def inspect(self, layer: Layer) -> None:
        """Check a custom layer, and compile any layer for the kernel view."""
        project = self.project
        self.verdicts.pop(layer.id, None)

        async def job() -> None:
            widths = _widths(project, layer, await self._facts(project.data))
            if layer.kind == "custom":
                await self._check(project.data, layer, widths, gradients=True)
                await self._check_values(project.up_to(layer.id))
            await self._compile(project.data, layer, widths)
            self.verdicts[layer.id] = Verdict(project.up_to(layer.id), None)

        self._submit("Checking" if layer.kind == "custom" else "Compiling", job, project, layer)

    def export(self, deliver: Callable[[bytes, str], None]) -> None:
        """Hands over the script and its name, once its own layers have passed their checks."""
        project = self.project

        async def job() -> None:
            await self._check_layers(project, await self._facts(project.data))
            name, content = script.exported(project)
            deliver(content, name)

        self._submit("Exporting", job, project)

    def _compile_first(self, project: Project) -> None:
        """Fill the kernel view, unless it shows a layer of this model already."""
        first = next((x for x in project.layers if KINDS[x.kind].reads_graph), None)
        shown = self.compiled
        if not first or (shown and shown.layer in project.layers and shown.data == project.data):
            return

        async def job() -> None:
            widths = _widths(project, first, await self._facts(project.data))
            await self._compile(project.data, first, widths)

        self._submit("Compiling", job)

    def fetch_ptx(self, compiled: Compiled, part: str, position: int) -> None:
        async def job() -> None:
            if not compiled.ptx[part, position]:
                alone = Project(compiled.data, (compiled.layer,))
                fields: Event = {"part": part, "position": position, **compiled.widths}
                compiled.ptx[part, position] = (await self._run("ptx", alone, **fields))["text"]

        compiled.ptx.setdefault((part, position), "")
        self._submit("Compiling PTX", job)

    def time_against_pyg(self, run: Run) -> None:
        layers = [(KINDS[x.kind].module, script.arguments(x)) for x in run.project.layers]

        async def job() -> None:
            if run.versus:
                return
            try:
                run.versus = await self._run("versus", run.project, layers=layers)
            finally:
                self.worker.kill()  # PyTorch's threads would disturb later times
            await self.worker.start()

        self._submit("Timing PyG", job)

    def forget(self, run: Run) -> None:
        self.runs = [other for other in self.runs if other is not run]

    def stop(self) -> None:
        self._cancel()
        self._submit("Stopping", self.worker.start)  # so that the next job finds a warm child

    def _cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    async def close(self) -> None:
        self._cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        await self.worker.close()

    def _submit(
        self,
        title: str,
        job: Callable[[], Awaitable[object]],
        project: Project | None = None,
        layer: Layer | None = None,
    ) -> asyncio.Task[None]:
        """A failure that names no layer is laid to `layer`, if there is one."""

        async def in_turn() -> None:
            async with self._turn:
                try:
                    await job()
                except Failure as failure:
                    problem = failure.problem
                    if project and (blamed := project.layer(problem.layer or 0) or layer):
                        self.verdicts[blamed.id] = Verdict(project.up_to(blamed.id), problem)
                    else:
                        self.error = problem.message

        task, self.error = asyncio.create_task(in_turn()), ""
        self.tasks[task] = title
        task.add_done_callback(self.tasks.pop)
        return task

    async def _run(
        self,
        name: str,
        project: Project,
        heard: Callable[[Event], None] = lambda event: None,
        **fields: Any,
    ) -> Event:
        written = script.written(project)
        # A new folder each time, since Python remembers a file's lines by its path.
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        try:
            (path := folder / script.NAME).write_bytes(written.text.encode(errors="replace"))
            for upload in project.data.uploads.values():
                os.link(upload.stored, folder / upload.file)
            names = {upload.file: upload.name for upload in project.data.uploads.values()}
            job = {"script": str(path), "own_lines": written.own_lines, "data": repr(project.data)}
            return await self.worker.run(
                {**job, "names": names, "name": name, "fields": fields}, heard
            )
        except JobError as error:
            raise Failure(written.problem(error.message, error.line)) from None
        except OSError as error:
            raise Failure(Problem(f"The job could not start: {error}.")) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def _facts(self, data: Data) -> Facts:
        if data not in self._loaded:
            try:
                for problem in review.data_problems(data):
                    raise Failure(problem)
                self._loaded[data] = Facts(**await self._run("describe", Project(data)))
            except Failure as failure:
                self._loaded[data] = failure.problem.message
        if isinstance(found := self._loaded[data], str):
            raise Failure(Problem(found))
        return found

    async def _check(
        self, data: Data, layer: Layer, widths: dict[str, Any], gradients: bool
    ) -> None:
        wrong = await self._run("check", Project(data, (layer,)), gradients=gradients, **widths)
        function = editors.function_of(layer)
        if message := wrong.get("shape"):
            raise Failure(Problem(message, layer.id, "forward", function.body[-1].lineno))
        if message := wrong.get("gradients"):
            places = (editors.place_of_rule(layer, x) for x in re.findall(r"`(\w+)`", message))
            place = next(filter(None, places), ("forward", function.lineno))
            raise Failure(Problem(message, layer.id, *place))

    async def _check_values(self, project: Project) -> None:
        """On the data itself, since random inputs may be negative where the true ones are not."""
        names = set(editors.RESERVED)
        if not any(any(review.layer_problems(layer, names)) for layer in project.layers):
            await self._run("require_finite", project)

    async def _check_layers(self, project: Project, facts: Facts) -> None:
        for layer in project.layers:
            if layer.kind == "custom":  # a hand-written gradient is never taken on trust
                widths = _widths(project, layer, facts)
                await self._check(project.data, layer, widths, editors.has_own_gradient(layer))

    async def _compile(self, data: Data, layer: Layer, widths: dict[str, Any]) -> None:
        alone = Project(data, (layer,))
        written = script.written(alone)
        plans = await self._run("kernels", alone, own=written.own_lines, **widths)
        for kernel in (kernel for plan in plans.values() for kernel in plan["kernels"]):
            kernel["excerpts"] = list(map(written.in_editors, kernel["excerpts"]))
        self.compiled = Compiled(layer, data, widths, plans)

    async def _train(self, run: Run) -> None:
        project = run.project

        def heard(event: Event) -> None:
            run.losses.append(event["loss"])
            run.accuracies.append(event["accuracy"])

        try:
            facts = await self._facts(project.data)
            for problem in review.problems(project, facts):
                raise Failure(problem)
            run.facts = facts
            await self._check_layers(project, facts)
            run.result = await self._run("train", project, heard, hidden=_hidden(project))
        except Failure as failure:
            run.error = (problem := failure.problem).message
            if blamed := project.layer(problem.layer or 0):
                self.verdicts[blamed.id] = Verdict(project.up_to(blamed.id), problem)
                run.error = f"In {layer_title(blamed)}: {run.error}"


def _widths(project: Project, layer: Layer, facts: Facts) -> dict[str, int]:
    """Raises if the layer cannot be built."""
    for problem in review.layer_problems(layer, set(editors.RESERVED)):
        raise Failure(problem)
    inputs, outputs = review.widths(project.up_to(layer.id), facts)[-2:]
    if isinstance(inputs, str) or isinstance(outputs, str):
        raise Failure(Problem("Set the width of the layer before this one first.", layer.id))
    return {"inputs": inputs, "outputs": outputs}


def _hidden(project: Project) -> int:
    """How many layers give the embeddings: all before the classifier, if they read the graph."""
    last = max(position for position, x in enumerate(project.layers) if x.has_weights)
    before = project.layers[:last]
    return last if any(KINDS[x.kind].reads_graph for x in before) else len(project.layers)

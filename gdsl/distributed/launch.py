"""Starting MPI ranks on this host with `mpiexec`."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from gdsl.errors import MissingExtraError, how_to_install


def mpiexec_command(workers: int, arguments: Sequence[str]) -> list[str]:
    """The command that runs this Python with `arguments` on so many ranks."""
    # The one that pip installed comes first, since it belongs to the library that mpi4py loads.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=folders)
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise MissingExtraError(
            f"Training on a ring needs `mpi4py` and `mpiexec`. {how_to_install('mpi')}"
        )
    return [mpiexec, "-n", str(workers), sys.executable, *arguments]


def become_ring(workers: int, arguments: Sequence[str]) -> NoReturn:
    """Replace this process, so that signals and the exit status are those of `mpiexec`."""
    command = mpiexec_command(workers, arguments)
    sys.stdout.flush()
    os.execv(command[0], command)

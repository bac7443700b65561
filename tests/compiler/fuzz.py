"""Compare random programs at each level: the literal run, the IR after each pass, the kernels.

PYTHONPATH=tests python -m compiler.fuzz --programs 2000 --kernels 200
"""

import argparse
import gc
import itertools
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import graphs
import numpy as np
import scipy.sparse

import gdsl
from compiler import oracle
from compiler.random_programs import EPOCH, INTEGER_TYPES, KINDS, generate
from gdsl.ir import elementwise as ew
from gdsl.runtime.binding import Formulas

_GRAPHS = ["plain"] * 6 + ["many_vertices", "no_edges", "no_vertices"]
_OFFSETS = {np.float32: 2.0**17, np.float64: 2.0**33}


def check(seed, folder, device=None):
    """Raises at the first disagreement. With a `device`, its kernels run too."""
    program, rng = generate(seed), np.random.default_rng(seed)
    path = Path(folder) / f"program_{seed}.py"
    path.write_text(program.source)
    defined = runpy.run_path(str(path))
    model, loss = defined["model"], defined["loss"]
    # Only kernels treat a hub differently, so the IR alone gets fewer of those slow graphs.
    more = ["hubs"] * 4 if device else ["hubs"] + ["plain"] * 20
    graph = graphs.GRAPHS[rng.choice(_GRAPHS + (more[4:] if program.nested else more))](rng)
    dtype = np.float32 if rng.random() < 0.5 else np.float64
    arrays = [_array(argument, graph, rng, dtype) for argument in program.arguments.values()]

    value = oracle.literally(model, graph, *arrays)
    assert np.isfinite(value).all(), "the literal run is not finite"
    _compare(model, [graph, *arrays], [value], device)

    args = [graph, rng.normal(size=value.shape).astype(value.dtype), *arrays]
    step = gdsl.value_and_grad(loss, program.varying)
    total, *grads = oracle.evaluated(step, *args)
    assert all(np.isfinite(grad).all() for grad in grads), "a gradient is not finite"
    _compare(step, args, [total, *grads], device)
    if value.dtype == np.float64:
        formula = Formulas(oracle.traced(step, *args)[0][:1])
        movable = {at: x for at, x in zip(program.varying, grads) if not _has_offset(args[at])}
        oracle.assert_matches_differences(
            lambda *moved: formula(oracle.traced(step, *moved)[1])[0], args, movable, rng
        )


def _has_offset(x):
    """Such an array has no digits to spare for a small step, and its differences are exact."""
    return x.size and x.min() > 1000


def _array(argument, graph, rng, dtype):
    rows, shape, holds = argument
    values = graphs.array((*rows, *shape), graph, rng, dtype)
    if holds == "kinds":
        return rng.integers(0, KINDS, values.shape)
    if holds in INTEGER_TYPES:
        lowest = -3 if holds.startswith("int") else 0
        return rng.integers(lowest, 2 if holds == "bool" else 4, values.shape).astype(holds)
    if holds == "times":
        return EPOCH + rng.integers(0, 100, values.shape)
    if holds == "offset":
        return values + dtype(_OFFSETS[dtype])
    if holds == "weight":
        return values * dtype(2 / np.sqrt(max(shape)))
    if holds == "sparse":
        return scipy.sparse.csr_array(np.where(rng.random(values.shape) < 0.3, values, 0))
    if holds.startswith("positive"):
        values = 0.5 + abs(values)
        unused = np.setdiff1d(np.arange(graph.num_nodes), getattr(graph, holds[-3:]))
        values[unused] = rng.choice([0, -1, np.nan, np.inf], values[unused].shape)
    return values


def _compare(function, args, expected, device):
    scales = itertools.cycle((-2, 2))

    def evaluated(*args):
        """With `tanh` and `sigmoid` off in their last digit, which is all that `1 - y` may keep."""
        nodes, binding = oracle.traced(function, *args)
        units = next(scales)

        def misround(node, value, arguments):
            if node.op in (ew.tanh, ew.sigmoid) and value.flags.writeable:
                value *= 1 + units * np.finfo(value.dtype).eps

        return Formulas(nodes)(binding, misround)

    def run(*args):
        with gdsl.device(device):
            return oracle.flat(function(*args))

    raw, binding = oracle.traced(function, *args)
    for name, nodes in [("tracing", raw), *oracle.after_each_pass(raw)]:
        assert [x.type for x in nodes] == [x.type for x in raw], f"{name} changed a type"
        _agree(Formulas(nodes)(binding), expected, f"after {name}", args, evaluated)
    if device:
        _agree(run(*args), expected, f"on {device}", args, evaluated, run)


def _agree(actual, expected, what, args, *ways):
    for position, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            oracle.assert_close(mine, theirs)
        except AssertionError:
            # A result that cancels to nothing is all rounding, of terms as large as the others.
            noise = np.finfo(theirs.dtype).eps * max(np.abs(x).max(initial=0) for x in expected)
            slack = sum(_sensitivity(way, args, position) for way in ways) + 4 * noise
            oracle.assert_close(mine, theirs, f"result {position} {what}", slack)


def _sensitivity(way, args, position):
    """How far a result moves when the arguments are rounded differently."""
    rng = np.random.default_rng(0)

    def nudged(x):
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or _has_offset(x):
            return x
        return np.asarray(x * (1 + 16 * np.finfo(x.dtype).eps * rng.normal(size=x.shape)), x.dtype)

    results = [way(*map(nudged, args))[position] for _ in range(8)]
    return 2 * float(np.ptp(results, axis=0).max(initial=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--kernels", type=int, default=10, help="how many also run as kernels")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", action="store_true", help="print the programs that fail")
    options, failed = parser.parse_args(), []
    gc.set_threshold(100_000)  # tracing makes many small objects, and few of them are garbage
    with tempfile.TemporaryDirectory() as folder:
        for done, seed in enumerate(range(options.first, options.first + options.programs)):
            if done and done % 100 == 0:
                print(f"{done} done, {len(failed)} failed", flush=True)
            try:
                check(seed, folder, options.device if done < options.kernels else None)
            except Exception:
                failed.append(seed)
                source = generate(seed).source * options.show
                print(
                    f"seed {seed}\n{source}{traceback.format_exc(limit=-2, chain=False)}",
                    flush=True,
                )
    kernels = min(options.kernels, options.programs)
    print(f"{options.programs} programs, {kernels} as kernels: {len(failed)} failed {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Time Undivided beside the other attention kernels on this machine."""

import argparse
import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from undivided.backends import dispatch
from undivided.cli import calls
from undivided.cli.bench import markdown, report
from undivided.cli.bench.cases import Case
from undivided.cli.bench.compare import compare
from undivided.cli.bench.measuring import AnySuite, EagerSuite, EngineSuite, LimitSuite, StatedSuite, Suite
from undivided.cli.bench.peers import PEERS
from undivided.cli.bench.report import Results
from undivided.cli.bench.suites import CPU, FORWARD, SUITES
from undivided.cli.errors import UsageError, require

GPU_DEFAULTS = ("short", "forward", "backward")
SUSTAINED_SECONDS = 1.5
PICTURES = (".png", ".svg", ".pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)}; the name before a slash gives all its parts "
        f"(default: {' '.join(GPU_DEFAULTS)} with a GPU, cpu without)",
    )
    parser.add_argument(
        "--rows",
        action="append",
        metavar="TEXT",
        help="only the rows whose name has this text, in any case; repeatable",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink host and the model suites, so that a CPU runs them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results, after every row")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw a chart ({', '.join(PICTURES)})")
    parser.add_argument(
        "--peers", type=_peers, metavar="NAME,...", help=f"run only these of {', '.join(PEERS)}; `none` runs ours alone"
    )
    parser.add_argument(
        "--backend",
        choices=dispatch.NAMES,
        help="the back end of ours to time (default: our own kernels on an sm_90 card, else the automatic choice)",
    )
    parser.add_argument("--tune-flex", action="store_true", help="autotune FlexAttention, for about 30 s a row")
    parser.add_argument("--sustained", action="store_true", help="also time each contender at the card's power limit")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"with --sustained: how long each contender runs in each row (default: {SUSTAINED_SECONDS})",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--load", type=Path, metavar="FILE", help="show results saved by --json, and measure nothing")
    source.add_argument(
        "--shape",
        type=_shape,
        action="append",
        metavar="B,S,H,D",
        help="a shape of your own, or several; H may be heads/KV heads and D may be dim/V's dim: 2,4096,32/8,128",
    )
    shape = parser.add_argument_group("with --shape")
    shape.add_argument("--causal", action="store_true", help="hide later keys")
    shape.add_argument("--backward", action="store_true", help="time the backward pass instead of the forward")
    shape.add_argument("--dtype", choices=calls.DTYPES, help="default: bfloat16 with a GPU, float32 without")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a result of ours was wrong, or a row failed."""
    _check(arguments)
    found = _load(arguments) if arguments.load else _measure(_choose(arguments), arguments.json)
    if arguments.markdown:
        markdown.save(found, arguments.markdown)
    if arguments.plot:
        from undivided.cli.bench import chart

        chart.plot(found, arguments.plot)
    return int(any(row.fault for results in found for row in results.rows))


def _shape(text: str) -> Case:
    batch, seq, seq_k, heads, kv_heads, dim, dim_v = calls.shape(text)
    if seq != seq_k:
        raise argparse.ArgumentTypeError(f"queries and keys must have one length, got {seq}/{seq_k}")
    if seq == 1:
        raise argparse.ArgumentTypeError("the length must be at least 2: with one key there is no softmax to check")
    if heads % kv_heads:
        raise argparse.ArgumentTypeError(f"{heads} heads are not a multiple of {kv_heads} KV heads")
    return Case(batch, seq, heads, kv_heads, dim, dim_v)


def _peers(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in (*PEERS, "none"):
            raise argparse.ArgumentTypeError(f"no peer {name!r}; choose from {', '.join(PEERS)}, none")
    return names


def _check(arguments: argparse.Namespace) -> None:
    require("rich", extra="bench")
    if arguments.plot:
        require("matplotlib", extra="bench")
        if arguments.plot.suffix not in PICTURES:
            raise UsageError(f"--plot {arguments.plot} must end in one of {', '.join(PICTURES)}")
    if not arguments.shape and (arguments.causal or arguments.backward or arguments.dtype):
        raise UsageError("--causal, --backward and --dtype need --shape")
    if arguments.load and arguments.json:
        raise UsageError("--json has nothing to save with --load")
    if arguments.load and (arguments.peers or arguments.backend or arguments.tune_flex or arguments.sustained):
        raise UsageError("--load measures nothing, so it takes no --peers, --backend, --tune-flex or --sustained")
    if arguments.tiny and (arguments.load or arguments.shape):
        raise UsageError("--tiny shrinks a suite, so it goes with neither --load nor --shape")
    if arguments.seconds is not None and not arguments.sustained:
        raise UsageError("--seconds needs --sustained")
    if arguments.seconds is not None and not 0 < arguments.seconds < math.inf:
        raise UsageError(f"--seconds must be a positive number, got {arguments.seconds}")
    for path in filter(None, (arguments.json, arguments.markdown, arguments.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise UsageError(f"cannot write {path}: name a file in a folder that exists and is writable")


def _select(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    selected = []
    for word in wanted:
        matches = [name for name in names if word in (name, name.partition("/")[0])]
        if not matches:
            raise UsageError(f"no suite {word!r}; choose from {', '.join(names)}")
        selected += matches
    return list(dict.fromkeys(selected))


def _matching(names: Iterable[str], texts: Sequence[str] | None) -> set[str]:
    """The names of the rows that --rows asks for."""
    names = set(names)
    if not texts:
        return names
    matching = set()
    for text in texts:
        if not (found := {name for name in names if text.casefold() in name.casefold()}):
            raise UsageError(f"no row of these suites has {text!r} in its name")
        matching |= found
    return matching


def _choose(arguments: argparse.Namespace) -> dict[str, AnySuite]:
    has_gpu = torch.cuda.is_available()
    suites: dict[str, Any] = {name: SUITES[name] for name in _select(arguments.suites, SUITES)}
    if arguments.shape:
        model = FORWARD if has_gpu else CPU
        dtype = arguments.dtype or model.cases[0].dtype
        cases = [
            replace(case, causal=arguments.causal, backward=arguments.backward, dtype=dtype) for case in arguments.shape
        ]
        suites["shape"] = replace(model, title="Your shapes", cases=cases)
    suites = suites or {name: SUITES[name] for name in (GPU_DEFAULTS if has_gpu else ["cpu"])}
    wanted = _matching((str(case) for suite in suites.values() for case in suite.cases), arguments.rows)
    return {
        name: _vary(name, replace(suite, cases=kept), arguments, has_gpu)
        for name, suite in suites.items()
        if (kept := [case for case in suite.cases if str(case) in wanted])
    }


def _vary(name: str, suite: AnySuite, arguments: argparse.Namespace, has_gpu: bool) -> AnySuite:
    """The suite as the options ask for it, if it can run that way."""
    if arguments.sustained:
        if isinstance(suite, LimitSuite):
            raise UsageError(f"the limits of {name} come from bursts, so it has no --sustained figure")
        if isinstance(suite, StatedSuite):
            raise UsageError(f"the baseline of {name} is not measured here, so it has no --sustained figure")
        if not (isinstance(suite, EngineSuite) or (isinstance(suite, Suite) and suite.method is compare)):
            raise UsageError(f"{name} times the host, so it has no --sustained figure; run it on its own")
        suite = suite.sustained(arguments.seconds or SUSTAINED_SECONDS)
    if arguments.tiny:
        if not isinstance(suite, EagerSuite):
            raise UsageError(f"{name} has no --tiny form; host, models-short, models-long and models-topk do")
        suite = suite.shrunk("cuda" if has_gpu else "cpu")
    if suite.device == "cuda" and not has_gpu:
        advice = "--tiny" if isinstance(suite, EagerSuite) else "`cpu` or --shape"
        raise UsageError(f"{name} needs a CUDA GPU, and PyTorch finds none; try {advice}")
    if suite.packages:
        require(suite.packages[0], extra="bench-models")
    if arguments.backend:
        suite = suite.on(arguments.backend)
    return suite.against(arguments.peers or PEERS, arguments.tune_flex)


def _measure(suites: dict[str, AnySuite], json_path: Path | None) -> list[Results]:
    from undivided.cli.bench import terminal

    found = []
    for name, suite in suites.items():
        machine = ", ".join(
            [report.describe_machine(torch.device(suite.device)), *report.describe_packages(suite.packages)]
        )
        results = Results(name, suite.title, suite.unit, machine, list(suite.contenders))
        if isinstance(suite, LimitSuite):
            results = replace(results, machine=f"{machine}, {suite.rates}", allowance=suite.allowance)
        found.append(results)
        for case in terminal.progress(name, suite.cases):
            results.rows.append(suite.measure(case))
            if json_path:
                report.save(found, json_path)
        terminal.show(results)
    return found


def _load(arguments: argparse.Namespace) -> list[Results]:
    from undivided.cli.bench import terminal

    path = arguments.load
    try:
        saved = {results.name: results for results in report.load(path)}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"cannot read {path} as results saved by --json: {error}") from error
    if not saved:
        raise UsageError(f"{path} holds no results")
    found = [saved[name] for name in _select(arguments.suites, saved) or saved]
    if arguments.rows:
        wanted = _matching((row.case for results in found for row in results.rows), arguments.rows)
        found = [replace(results, rows=[row for row in results.rows if row.case in wanted]) for results in found]
        found = [results for results in found if results.rows]
    for results in found:
        terminal.show(results)
    return found

"""Check and time several contenders on one case."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from undivided.cli.bench import clocks, graphs
from undivided.cli.bench.accuracy import Reference
from undivided.cli.bench.cases import FP8, Case, draw
from undivided.cli.bench.report import Row
from undivided.cli.bench.steps import Contender, Step, UnavailableError

AnyCase = TypeVar("AnyCase")
AnyInputs = TypeVar("AnyInputs")
Check = Callable[[Step], float | None]  # runs a step and gives its error, if it can have one
Times = tuple[dict[str, float], dict[str, float] | None]  # a row's `figures` and `sustained`

WRONG = 1e-2  # a peer with this error is not computing attention, and sets no mark
WRONG_IN_FP8 = 6e-2  # where the softmax weights keep three bits of mantissa
TOLERANCE = 2  # times the error of the peer that does
NOISE = 1e-5  # below this, the float32 reference is no better than what it judges


def compare(
    case: Case,
    contenders: Mapping[str, Contender],
    device: torch.device,
    clock: clocks.Clock = clocks.device_seconds,
    sustained_seconds: float = 0,
) -> Row:
    """The row's figures are seconds per call. Decoding is timed as a server runs it, and the rest in bursts."""
    layers = [draw(case, device, seed) for seed in range(graphs.count_layers(case.cache_bytes()) if case.decode else 1)]
    inputs = layers[-1]
    references: dict[Case, Reference] = {}

    def error(step: Step) -> float | None:
        results = step.results()
        if case.dropout:  # each kernel drops other weights, so there is nothing to compare with
            return None
        solved, tensors = step.instead or (case, inputs)
        if solved not in references:
            references[solved] = Reference(solved, tensors)
        return references[solved].error(results)

    if case.decode:
        row = run_in_graphs(case, layers, contenders, error, device, sustained_seconds)
    else:
        row = run_in_bursts(case, inputs, contenders, error, device, sustained_seconds, clock)
    judge(row, subject=next(iter(contenders)), wrong=WRONG_IN_FP8 if case.dtype == FP8 else WRONG)
    return row


def run_in_bursts(
    case: AnyCase,
    inputs: AnyInputs,
    contenders: Mapping[str, Callable[[AnyCase, AnyInputs], Step]],
    error: Check,
    device: torch.device,
    sustained_seconds: float,
    clock: clocks.Clock = clocks.device_seconds,
) -> Row:
    """A row that is yet to be judged."""

    def time(steps: Mapping[str, Step]) -> Times:
        bursts = clocks.take_turns(steps, clock, device)
        return bursts, clocks.sustain(steps, bursts, sustained_seconds, device) if sustained_seconds else None

    return _run(str(case), contenders, lambda name: contenders[name](case, inputs), error, time)


def run_in_graphs(
    case: AnyCase,
    layers: Sequence[AnyInputs],
    contenders: Mapping[str, Callable[[AnyCase, AnyInputs], Step]],
    error: Check,
    device: torch.device,
    sustained_seconds: float,
) -> Row:
    """A row that is yet to be judged. `error` is given steps whose results are the last layer's."""
    model = graphs.Model(len(layers), device)

    def capture(name: str) -> Step:
        return model.capture([contenders[name](case, layer) for layer in layers])

    return _run(str(case), contenders, capture, error, lambda replays: model.time(replays, sustained_seconds))


def _run(
    title: str,
    names: Iterable[str],
    prepare: Callable[[str], Step],
    error: Check,
    time: Callable[[Mapping[str, Step]], Times],
) -> Row:
    row = Row(title)

    def check(name: str, step: Step) -> None:
        if (found := error(step)) is not None:
            row.errors[name] = max(row.errors.get(name, 0), found)

    steps = {}
    for name in names:
        with noting_refusal(row, name):
            step = prepare(name)
            check(name, step)
            steps[name] = step
    row.figures, row.sustained = time(steps)
    # Once more, for a kernel that leaves state behind and is right only the first time.
    for name, step in steps.items():
        check(name, step)
    return row


@contextlib.contextmanager
def noting_refusal(row: Row, name: str) -> Iterator[None]:
    """Kernels refuse a case with exceptions of every type. That belongs in the report, and the others go on."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch precedes a refusal with a warning for each of its kernels
            yield
    except Exception as error:
        row.refusals[name] = describe(error)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"


def judge(row: Row, subject: str, wrong: float, as_accurate: bool = True) -> None:
    """Gives the row its ratio if the subject is right: about `as_accurate` as the fastest peer, or else not `wrong`."""
    errors = dict.fromkeys(row.figures, 0.0) | row.errors
    peers = [name for name in row.figures if name != subject and errors[name] < wrong]
    for name in row.figures:
        if name not in (subject, *peers):
            row.refusals[name] = f"wrong, with an error of {wrong} or more"
    if subject not in row.figures:
        return
    fastest = min(peers, key=row.figures.__getitem__, default=None)
    allowed = wrong if fastest is None or not as_accurate else max(TOLERANCE * errors[fastest], NOISE)
    row.inaccurate = errors[subject] > allowed
    if fastest is not None and not row.inaccurate:
        row.ratio = row.figures[fastest] / row.figures[subject]
        # A peer without a sustained figure might have been the fastest.
        if row.sustained and row.sustained.keys() >= {subject, *peers}:
            row.sustained_ratio = min(row.sustained[name] for name in peers) / row.sustained[subject]

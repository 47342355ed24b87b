"""What `explain` returns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from compiled_optim.ir.kernel import Kernel, KernelKey, PassReport
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.cpu.threads import share_of_cores, thread_count

# A step of this many elements takes milliseconds on one core.
_LARGE = 1 << 22


@dataclass(frozen=True)
class BucketReport:
    """Tensors that one kernel updated in the last step."""

    _key: KernelKey = field(repr=False)
    device: torch.device
    target: str
    tensors: int
    elements: int
    # `Bucket.copied`, under the name that users know.
    staged: bool
    _kernel: Kernel | None = field(repr=False)
    route: str = ""

    @classmethod
    def of(cls, bucket: Bucket, target: str, kernel: Kernel | None = None, route: str = "") -> "BucketReport":
        return cls(
            bucket.key,
            bucket.device,
            target,
            len(bucket.sizes),
            bucket.ends[-1],
            bucket.copied,
            kernel,
            route,
        )

    @property
    def kind(self) -> str:
        return str(self._key)

    @property
    def passes(self) -> tuple[PassReport, ...]:
        return self._kernel.reports if self._kernel else ()

    def __str__(self) -> str:
        lines = [
            f"{self.kind}, {self.device}: {self.tensors} tensors, {self.elements:,} elements -> {self.target}"
        ]
        if self.route:
            lines.append(f"  route: {self.route}")
        if self.staged:
            lines.append("  staged: complex, or copied each step because the strides differ or leave gaps")
        return "\n".join(lines + _lines(self.passes))


def merged(reports: Iterable[BucketReport]) -> tuple[BucketReport, ...]:
    """One report for each kernel and device."""
    totals: dict[BucketReport, tuple[int, int]] = {}
    for report in reports:
        tensors, elements = totals.get(blank := replace(report, tensors=0, elements=0), (0, 0))
        totals[blank] = tensors + report.tensors, elements + report.elements
    return tuple(replace(blank, tensors=total[0], elements=total[1]) for blank, total in totals.items())


def host_threads(reports: Iterable[BucketReport], chosen: int | None) -> tuple[int | None, int]:
    """The threads of a step's kernels on the host, and the cores that a large step leaves idle."""
    elements = sum(report.elements for report in reports if report.target == "cpu")
    if not elements:
        return None, 0
    threads = thread_count(chosen)
    return threads, max(0, share_of_cores() - threads) if elements >= _LARGE else 0


@dataclass(frozen=True, eq=False)
class GraphReport:
    """A graph that Dynamo traced from a step without a rule, and what runs the ops that were not fused."""

    passes: tuple[PassReport, ...]
    other_ops: int
    other_ops_run_by: str

    def __bool__(self) -> bool:
        return bool(self.passes) or self.other_ops_run_by != "eager"

    def __str__(self) -> str:
        head = f"traced graph: {self.other_ops} ops outside the kernels -> {self.other_ops_run_by}"
        return "\n".join([head, *_lines(self.passes)])


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count:,} tensors"


def _lines(passes: tuple[PassReport, ...]) -> list[str]:
    return [f"  {report.name}: {report.matches} matched" for report in passes if report.matches]


@dataclass(frozen=True)
class Report:
    target: str
    buckets: tuple[BucketReport, ...] = ()
    compilations: int = 0
    fallbacks: tuple[str, ...] = ()
    disabled: bool = False
    graphs: tuple[GraphReport, ...] = ()
    graph_breaks: tuple[str, ...] = ()
    # The `cpu` target's thread count, if it ran.
    threads: int | None = None
    idle_cores: int = 0

    def __str__(self) -> str:
        lines = [self._verdict(), *(f"fallback: {reason}" for reason in self.fallbacks)]
        lines += [f"graph break: {reason}" for reason in self.graph_breaks]
        if self.threads is not None:
            lines.append(f"threads: {self.threads}")
        if self.idle_cores:
            lines.append(
                f'  {self.idle_cores} of this rank\'s cores are idle: give compile_step threads="auto"'
            )
        lines += ["", f"target: {self.target}", f"compilations: {self.compilations}"]
        return "\n".join([*lines, *map(str, self.graphs), *map(str, self.buckets)])

    def _verdict(self) -> str:
        """Whether the last step was compiled, where, and if not, why."""
        if self.disabled:
            return "Not compiled: COMPILED_OPTIM_DISABLE is set."
        tensors = Counter[str]()
        for bucket in self.buckets:
            tensors[bucket.target] += bucket.tensors
        eager = tensors.pop("eager", 0)
        places = [f"{_tensors(count)} on the {target} target" for target, count in tensors.items()]
        compilers = dict.fromkeys(graph.other_ops_run_by for graph in self.graphs)
        places += [f"a traced graph through {name}" for name in compilers if name != "eager"]
        if places:
            verdict = "Partly compiled" if eager or self.fallbacks else "Compiled"
            rest = f", and {_tensors(eager)} eagerly" if eager else ""
            return f"{verdict}: {', '.join(places)}{rest}."
        if self.fallbacks:
            return "Not compiled, for the reasons below."
        if self.target == "eager":
            return "Not compiled: the target is eager. Pass fused=True, or call compile_step."
        if eager:
            return "Not compiled: the step ran eagerly."
        return "No kernel has run: no step has been taken yet, or the last had no gradients."

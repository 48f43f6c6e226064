"""The result of a comparison, as users get it."""

import dataclasses
import functools
import linecache
import os
import pathlib
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from paritylab._api.code_generation import judged_again
from paritylab._api.inspection import Inspection
from paritylab._api.site import Site
from paritylab._core import Key, ParityError, Place
from paritylab._core.site import Line
from paritylab._core.upcast import Upcast
from paritylab._diagnose.explaining import Explanation
from paritylab._locate.capture import Capture
from paritylab._locate.naming import at_cast
from paritylab._reproduce import checking
from paritylab._reproduce.reproducing import Reproducer
from paritylab._result import About, Finding, Log, Outcome, Tolerance, checked_tolerance, choosing, place_named, storage
from paritylab._result.upcast import blames_a_cast, to_fp32
from paritylab._store.recording import Recording
from paritylab._store.tape import Tape, index_files
from paritylab._views import report, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Path = str | os.PathLike[str]
NO_RECIPES = (
    "explain() reruns the recipes, which scripts, recordings and loaded results lack. Use compare on two recipes, or "
    "change one of a script's flags at a time."
)


class Investigator(Protocol):
    """Reruns a comparison. Each method serves the method of `Result` that has its name, or `write_reproducer`."""

    explains: ClassVar[bool]
    """Whether there are options that `explain` can switch back."""

    def upcast(self, upcast: Upcast, anchored: bool) -> "Investigator":
        """The same, with both sides upcast."""

    def explain(self, result: "Result") -> Explanation: ...

    def inspect(self, step: int, key: Key, least_error: float) -> Capture: ...

    def locate(self, finding: Finding, key: Key, coarsest_format: str) -> Place: ...

    def reproduce(
        self, finding: Finding, key: Key, folder: pathlib.Path, standalone: bool, coarsest_format: str
    ) -> Reproducer: ...


class Result(Outcome):
    """A comparison's verdict, and every measurement behind it."""

    def __init__(
        self,
        log: Log,
        about: About,
        tolerance: str | Tolerance,
        unfinished: str = "",
        investigator: Investigator | None = None,
    ) -> None:
        super().__init__(log, about, tolerance, unfinished)
        self._investigator = investigator
        self._sites: dict[Finding, Site] = {}

    def with_tolerance(self, tolerance: str | Tolerance) -> "Result":
        """The same measurements judged again. Where they cannot decide, the verdict is "inconclusive"."""
        about, tolerance = self._about, checked_tolerance(tolerance)
        unfinished = self._unfinished
        if tolerance != self.tolerance:
            about, unfinished = (
                dataclasses.replace(about, code=judged_again(about.code, tolerance)),
                self._steps_missing,
            )
        result = Result(self._log, about, tolerance, unfinished, self._investigator)
        result._sites = self._sites
        return result

    def explain(self) -> Explanation:
        """Rerun with the differing options switched back, and return the smallest set that still diverges.

        >>> sorted(result.explain())
        ['hooks.after_backward']
        """
        if self.first is None:
            raise ParityError(f"There is no divergence to explain. {self.summary}")
        if self._investigator is None:
            raise ParityError(NO_RECIPES)
        return self._investigator.explain(self)

    def _rerunner(self, method: str, finding: Finding | None) -> Investigator:
        """It reruns the sides in the format in which `finding` showed."""
        if self._investigator is None:
            held = "Recordings hold sketches" if self._about.sketched else "A saved result holds measurements"
            raise ParityError(
                f"{method}() has to rerun the comparison. {held}, but no code, weights or batches. "
                "Run paritylab.compare on the two recipes or scripts, and call it on that result."
            )
        if finding and finding.upcast:
            return self._investigator.upcast(to_fp32(self._about.coarsest_format), self.anchored)
        return self._investigator

    def inspect(self, step: int | None = None, phase: str | None = None, tensor: str | None = None) -> Inspection:
        """Rerun, and fetch a tensor of both sides with the step's batch and state: by default the first finding's.

        If the first finding showed only upcast to fp32, the rerun is upcast too.

        >>> result.inspect(tensor="fc3.weight").difference.shape
        torch.Size([64, 64])
        """
        investigator = self._rerunner("inspect", self.first)
        step, key, least_error = choosing.tensor_of(self, step, phase, tensor)
        capture = investigator.inspect(step, key, least_error)
        if capture.candidate is None and capture.reference is None:
            raise ParityError(f"Neither side has {place_named(*key.shown)} as a tensor at step {step}.")
        return Inspection(step, key, capture)

    def locate(self, finding: Finding | None = None) -> Site:
        """Rerun, and find the module, operator and line at fault: for the first finding, or another of `findings`.

        >>> result.locate().summary
        'The fault is in a hook, at mul_.'
        """
        finding, key = choosing.finding_of(self, finding, "locate")
        if finding not in self._sites:
            linecache.checkcache()
            coarse = "fp32" if finding.upcast else self._about.coarsest_format
            place = self._rerunner("locate", finding).locate(finding, key, coarse)
            if blames_a_cast(finding, self._log, self._about):
                place = at_cast(place, [Line(*line) for line in self._about.half_casts])
            self._sites[finding] = Site.at(place)
        return self._sites[finding]

    def write_reproducer(self, folder: Path, *, standalone: bool = False) -> Reproducer:
        """Shrink the first finding, and write `folder/reproduce.py`, which exits with 1 until the fault is mended.

        It imports your modules. With `standalone` it holds copies of what it needs from them, for others to run.
        """
        finding, key = choosing.finding_of(self, None, "reproduce")
        investigator, place = self._rerunner("write_reproducer", None), pathlib.Path(folder).expanduser()
        checking.check_free(place)
        return investigator.reproduce(finding, key, place, standalone, self._about.coarsest_format)

    @property
    def _site(self) -> Site | None:
        """The site of the first finding, once `locate` has been called."""
        return self._sites.get(self._measured[0]) if self.first and self._measured else None

    def save(self, path: Path) -> None:
        """Write everything but the recipes to a file that `paritylab.load` reads."""
        storage.save(self, path)

    def to_json(self, path: Path | None = None) -> str:
        """The verdict, findings, options, losses and environment. `save` keeps the table too."""
        return text.written(text.as_json(self, self._site._entry if self._site else None), path)

    def to_markdown(self, path: Path | None = None) -> str:
        """The verdict and its evidence, for a bug report."""
        return text.written(text.as_markdown(self, repr(self._site) if self._site else ""), path)

    def to_html(self, path: Path | None = None, *, title: str | None = None) -> str | None:
        """Write a report that needs no network and no JavaScript. Without a path, return it."""
        page = text.written(report.page(self, title, self._site._repr_html_() if self._site else ""), path)
        return page if path is None else None

    def plot_losses(self) -> "Figure":
        """Both loss curves, and their gap."""
        from paritylab._views import figures

        return figures.losses(self)

    def plot_heatmap(
        self, phase: str = "parameter", value: str | None = None, *, filter: str = "", depth: int | None = None
    ) -> "Figure":
        """Layers by steps. `value` is "drift" (the default, if any) or "floor"; `depth` folds names to that depth."""
        from paritylab._views import figures

        return figures.heatmap(self._telling if value == "floor" else self, phase, value, filter, depth)

    def plot_tensor(self, tensor: str | None = None, phase: str | None = None) -> "Figure":
        """One tensor's error against its floor and limit. By default, the first divergence's."""
        from paritylab._views import figures

        return figures.history(self._telling, tensor, phase)

    def plot_error_map(self) -> "Figure":
        """Where in the first diverging tensor the error lies."""
        from paritylab._views import figures

        return figures.error_map(self.first)

    def __repr__(self) -> str:
        return text.as_text(self, is_located=bool(self._site))

    def _repr_html_(self) -> Any:
        return report.fragment(self)


def load(path: Path, *, size_limit: int = storage.SIZE_LIMIT) -> Any:
    """The Result in a file that `result.save` wrote, or the recording or tape in a folder.

    >>> result.save("fault.parity")
    >>> paritylab.load("fault.parity").first.where
    'step 2, in the gradient of fc3.weight'
    """
    path = pathlib.Path(path).expanduser()
    if path.is_dir():
        return Tape(path) if index_files(path) else Recording(path)
    saved = storage.load(path, size_limit)
    return Result(saved._log, saved._about, saved.tolerance, saved._unfinished)


def write_report(subject: Any, path: Path, title: str | None = None) -> None:
    """A result's or a sweep's, in the format that the file's ending names."""
    html = functools.partial(subject.to_html, title=title)
    writers = {".html": html, ".htm": html, ".md": subject.to_markdown, ".json": subject.to_json}
    if (writer := writers.get(pathlib.Path(path).suffix.lower())) is None:
        raise ParityError(f"A report's name must end in .html, .md or .json, but got {os.fspath(path)!r}.")
    writer(path)

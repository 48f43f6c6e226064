"""HTML: the stand-alone report, and the pieces of it that notebooks and the lab show."""

import base64
import functools
import re
from collections.abc import Callable
from typing import Any

import jinja2
from markupsafe import Markup

from paritylab._core import counted
from paritylab._result import Outcome, Series
from paritylab._views import charts, tensor_charts, text
from paritylab._views.grid import PHASES, View, default_view, key_of_first, phases_of, value_label, values_of

_NUMBER = re.compile(r"((?:error|floor|limit|drift) \d[\d.]*(?:e[-+]\d+)?|\d[\d.]*e-\d+|\[\d+(?:, \d+){1,3}\])")


def _as_image(markup: Markup) -> str:
    """JupyterLab strips inline SVG from a notebook that it does not trust, but keeps an image."""
    backed = str(markup).replace('style="', 'color="#222" style="background:#fff;', 1)
    return "data:image/svg+xml;base64," + base64.b64encode(backed.encode()).decode()


def _breakable(name: object) -> Markup:
    """A name or an expression may wrap after its punctuation, and nowhere else unless it must."""
    return Markup("<wbr>").join(re.split(r"(?<=[.(=/])(?!\d|$)|(?<=[^\d]\.)", str(name)))


def _with_code(words: str) -> Markup:
    """Messages put the names of options between backticks."""
    parts = re.split(r"`([^`]+)`", words)
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _whole_numbers(words: str) -> Markup:
    """A browser would break 1e-06 at its minus sign, an index at its comma, and a number from its name."""
    parts = _NUMBER.split(words)
    whole = Markup('<span class="number">{}</span>')
    return Markup().join(whole.format(part) if at % 2 else part for at, part in enumerate(parts))


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("paritylab._views")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": text.number, "as_image": _as_image, "breakable": _breakable, "counted": counted}
    environment.filters |= {"whole_numbers": _whole_numbers, "with_code": _with_code}
    environment.globals["as_it_is"] = str
    environment.globals |= {"what_it_means": text.what_it_means, "tolerance_words": text.tolerance_words}
    return environment


def render(macro: str, *arguments: Any, template: str = "parts.html") -> Markup:
    return getattr(_templates().get_template(template).module, macro)(*arguments)


def _at_both_widths(draw: Callable[[charts.Room], Markup]) -> Markup:
    """The page has no script, so its style sheet picks one."""
    return render("both_widths", draw(charts.WIDE), draw(charts.NARROW))


def tensor_detail(result: Outcome, key: Series, step: int, history: Markup) -> Markup:
    """One tensor's history and its numbers at a step, with the finding that it belongs to."""
    own = next((found for found in result.findings if found.series == key), None)
    own = own or (result.first if key == key_of_first(result) else None)
    cause = own or next((found for found in result.findings if f"{key[0]}: {key[1]}" in found.effects), None)
    picture = tensor_charts.error_map(own) if own else Markup()
    return render("tensor", key, step, text.numbers_at(result, key, step), history, picture, cause, own is not None)


def fragment(result: Outcome, heading: str = "") -> str:
    return str(render("saved", result, charts.overview(shown := result._telling, default_view(shown)).markup, heading))


def _overview(result: Outcome, view: View, losses: bool = True) -> Markup:
    return _at_both_widths(lambda room: charts.overview(result, view, room, losses=losses).markup)


def _first_in_detail(result: Outcome) -> Markup:
    if (key := key_of_first(result)) is None or (first := result.first) is None:
        return Markup()
    history = _at_both_widths(lambda room: tensor_charts.history(result, key, first.step, min(room.width, 580)))
    return tensor_detail(result, key, first.step, history)


def page(result: Outcome, title: str | None, site: str = "", bisection: Any = None) -> str:
    """`site` is the markup of the code at fault. A `bisection` is the search that has led to this result."""
    main, fixed = default_view(result), result._judged.fixed is not None
    views = [View(phase, value) for phase in phases_of(result) for value in values_of(result)]
    return (
        _templates()
        .get_template("report.html")
        .render(
            result=result,
            site=Markup(site),
            bisection=bisection,
            title=title or result._about.title,
            code=result._about.code,
            drift=result._about.drift,
            worst_run=result._telling._about,
            fixed=fixed,
            overview=_overview(result, main),
            heatmaps=[
                (PHASES[view.phase], value_label(view.value, fixed), _overview(result, view, losses=False))
                for view in views
                if view != main
            ],
            upcast=result._upcast and result._upcast.steps and _overview(result._upcast, default_view(result._upcast)),
            detail=_first_in_detail(result._telling),
            worst=text.worst_tensors(result),
        )
    )


def sweep_page(sweep: Any, title: str | None) -> str:
    """Only cells that are not clean get charts, which keeps a large grid's page small."""
    drawn = [cell for cell in sweep.cells if cell.result and not cell.result.ok]
    overviews = {cell.number: _overview(shown := cell.result._telling, default_view(shown)) for cell in drawn}
    title = title or f"A sweep over {', '.join(sweep._axes)}"
    return _templates().get_template("sweep.html").render(sweep=sweep, title=title, overviews=overviews)

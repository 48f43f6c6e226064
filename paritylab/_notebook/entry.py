"""`paritylab.lab`, which imports the widget libraries only when it is called."""

import os
from typing import Any

from paritylab._api.diffing import Folders
from paritylab._api.result import Result
from paritylab._api.scripts import Comparable
from paritylab._api.sweeping import Sweep
from paritylab._core import RecipeError
from paritylab._core.errors import check_installed
from paritylab._launch.settings import Convert, Settings
from paritylab._result import Tolerance, checked_tolerance
from paritylab.recipe import Recipe
from paritylab.script import Script


def lab(
    recipe: Comparable | Result | Sweep | None = None,
    candidate: Comparable | None = None,
    *,
    steps: int = 30,
    tolerance: str | Tolerance = "auto",
    recordings: tuple[Folders, Folders] | None = None,
    drift: bool | None = None,
    same_start: bool = False,
    convert: Convert | None = None,
    upcast: bool = True,
) -> Any:
    """Widgets to set up a comparison, watch it train and look into the result.

    >>> paritylab.lab(recipe, recipe.replace(microbatches=2), steps=2).start().wait().steps
    2

    Args:
        recipe: Offered first, before the notebook's other recipes and the built-in ones. A name will do. A script,
            a command or a tape's folder becomes the reference. A result or a sweep opens for viewing.
        candidate: The widgets start from its options, and it supplies the candidate's functions. It too may be a
            script or a tape.
        recordings: The reference's and the candidate's folder, to follow as they grow.
        drift, same_start, convert, upcast: As for `compare`. `convert` is dropped when another recipe is chosen.
    """
    for library in ("ipywidgets", "anywidget"):
        check_installed(library, "lab")
    from paritylab._notebook.lab.app import Lab
    from paritylab._notebook.lab.shelf import Shelf
    from paritylab._notebook.lab.viewers import ResultViewer, SweepViewer

    if isinstance(recipe, Result):
        return ResultViewer(recipe)
    if isinstance(recipe, Sweep):
        return SweepViewer(recipe)
    for given in (recipe, candidate):
        if given is not None and not isinstance(given, Recipe | Script | str | os.PathLike):
            raise RecipeError(
                f"lab takes a Recipe, a Script, a tape's folder, a Result or a Sweep, but got a {type(given).__name__}."
            )
    if (candidate or convert) and not recipe:
        raise RecipeError(f"lab was given {'a candidate' if candidate else 'convert'} but no recipe to compare with.")
    shelf, level = Shelf(), checked_tolerance(tolerance)
    names = shelf.label(recipe, "recipe"), shelf.label(candidate, "candidate")
    jobs = any(name and not isinstance(shelf.get(name), Recipe) for name in names)
    if jobs and convert:
        raise RecipeError("`convert` needs two recipes, but lab was given a script or a tape.")
    settings = Settings(
        steps=steps, drift=not jobs if drift is None else drift, same_start=same_start, convert=convert, upcast=upcast
    )
    if jobs:
        return Lab(shelf, (None, None), (names[0] or "", names[1] or ""), settings, level, recordings)
    return Lab(shelf, names, None, settings, level, recordings)


Sweep.viewer = lab

"""`python -m paritylab._cli.rejudge FOLDER` judges the kept tapes of a check again. CONTRIBUTING.md says when."""

import logging
import sys
from pathlib import Path

from paritylab._api.result import Result
from paritylab._api.run import Run
from paritylab._backends.jobs.comparing import from_kept
from paritylab._core.errors import ParityError
from paritylab._result import About


def rejudge(folder: Path) -> Result:
    comparison, tolerance = from_kept(folder.expanduser().resolve())
    return Run(comparison, About(), tolerance, kept=False).wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        print(repr(rejudge(Path(sys.argv[1]))) if len(sys.argv) == 2 else __doc__)
    except ParityError as error:
        sys.exit(f"paritylab: {error}")

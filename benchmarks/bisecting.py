"""Whether `bisect` finds a fault of 0.5% in a bf16 job among 64 commits, and in how many checks.

python benchmarks/bisecting.py --fault 41 --crash 31

Four commits change only rounding. By default the one that crashes is the middle one, which is tried first.
"""

import argparse
import tempfile
import time
from pathlib import Path

from cases import repository

import paritylab

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fault", type=int, default=41)
    parser.add_argument("--crash", type=int, default=31)
    parser.add_argument("--html", help="write the report")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        hashes = repository.make(Path(folder), 64, given.fault, [given.crash], rounding=(7, 22, 36, 52))
        began, script = time.monotonic(), paritylab.Script("python train.py --bf16", cwd=folder)
        found = paritylab.bisect(script, good=hashes[0], steps=5)
        print(f"{found!r}\n\nIt took {time.monotonic() - began:.0f} seconds.")
        print("Right" if found.revision == hashes[given.fault] else "WRONG", f"commit, in {len(found.checks)} checks.")
        if given.html:
            found.to_html(given.html)

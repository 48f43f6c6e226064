"""A trial's two sides as scripts. They are real processes, forked from one that has imported the libraries."""

import contextlib
import pickle
import tempfile
from pathlib import Path

from cases.forked import forked_jobs

import paritylab
from drawn.architectures import ARCHITECTURES
from drawn.setups import RANKS


@contextlib.contextmanager
def scripts_of(trial):
    """The scripts do not resume, since a resumed job is another command."""
    models = [architecture.model_class.__module__ for architecture in ARCHITECTURES.values()]
    with forked_jobs("drawn.train", "drawn.faults", "drawn.setups", *models), tempfile.TemporaryDirectory() as folder:
        scripts = []
        for side, setup, fault in (("reference", trial.reference, None), ("candidate", trial.candidate, trial.fault)):
            (file := Path(folder, side)).write_bytes(pickle.dumps((setup, fault)))
            launcher = ["torchrun", f"--nproc-per-node={RANKS}"] if setup.engine else ["python"]
            scripts.append(paritylab.Script([*launcher, Path(__file__).with_name("train.py"), file]))
        yield scripts

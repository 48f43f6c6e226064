"""Keeping trial runs out of experiment trackers and off the Hugging Face Hub.

Each tracker is turned off by its own switch. A script's argument outranks the environment, as in
`wandb.init(mode="online")`, so the switch is also set in such calls. Trackers that only write files, such as
TensorBoard, need nothing.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import paritylab_trial as trial

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "CLEARML_LOG_MODEL": "FALSE",  # Hugging Face's callback for it fails when offline
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_HUB_WRITES = ("create_", "upload_", "preupload_", "update_", "delete_", "move_", "merge_", "duplicate_", "copy_")
_HUB_WRITES_TOO = ("super_squash_history", "batch_bucket_files")
_HUB_COMMITS = ("create_commit", "upload_file", "upload_folder")


def turn_off() -> None:
    os.environ.update(_SWITCHES)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name things on the server
        os.environ.pop(name, None)


def _force(owner: Any, name: str, **forced: Any) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def with_switch(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, **forced})

    setattr(owner, name, with_switch)


def _wandb(module: Any) -> None:
    def sweep(*args: Any, **kwargs: Any) -> None:
        trial.stop(
            "It was about to create or join a Weights & Biases sweep, which no switch turns off. Give paritylab a "
            "command that trains once, with one of the sweep's settings."
        )

    _force(module, "init", mode="disabled")
    module.sweep = module.agent = sweep


def _neptune(module: Any) -> None:
    for name in ("Run", "Project", "Model", "ModelVersion"):
        if hasattr(module, name):
            _force(getattr(module, name), "__init__", mode="debug")


def _comet(module: Any) -> None:
    _force(module, "start", online=False)
    _force(module.Experiment, "__init__", disabled=True)


def _local_mlflow(uri: Any) -> Any:
    """Each run has its own view of the files, so this folder is thrown away with the rest."""
    scheme = "databricks" if uri == "databricks" else urlsplit(str(uri or "")).scheme
    return uri if scheme in ("", "file", "sqlite") else "file:///tmp/paritylab-mlruns"


def _mlflow_uri(module: Any) -> None:
    original = module.get_tracking_uri
    module.get_tracking_uri = functools.wraps(original)(lambda: _local_mlflow(original()))


def _mlflow_client(module: Any) -> None:
    original = module.MlflowClient.__init__

    @functools.wraps(original)
    def init(client: Any, tracking_uri: Any = None, *args: Any, **kwargs: Any) -> None:
        original(client, _local_mlflow(tracking_uri), *args, **kwargs)

    module.MlflowClient.__init__ = init


def _mlflow_ids(module: Any) -> None:
    """A script may name a run or an experiment that exists only on its server."""
    start_run, set_experiment = module.start_run, module.set_experiment

    def known(lookup: str, given: Any) -> Any:
        try:
            return given if given and getattr(module.MlflowClient(), lookup)(given) else None
        except module.MlflowException:
            return None

    @functools.wraps(start_run)
    def start(run_id: Any = None, experiment_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        return start_run(known("get_run", run_id), known("get_experiment", experiment_id), *args, **kwargs)

    @functools.wraps(set_experiment)
    def choose(experiment_name: Any = None, experiment_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        if experiment_id and not known("get_experiment", experiment_id):
            experiment_name, experiment_id = str(experiment_id), None
        return set_experiment(experiment_name, experiment_id, *args, **kwargs)

    module.start_run, module.set_experiment = start, choose


def _hub(module: Any) -> None:
    """The Hub's only switch, HF_HUB_OFFLINE, stops downloads too. So its calls that write are answered here."""

    def skipped(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(module.HfApi, name))
        def answer(api: Any, *args: Any, **kwargs: Any) -> Any:
            repo = str(kwargs.get("repo_id") or next(iter(args), "trial"))
            url, result = f"{api.endpoint}/{'trial/' * ('/' not in repo)}{repo}", None
            if name == "create_repo":
                result = module.RepoUrl(url, endpoint=api.endpoint)
            elif name in _HUB_COMMITS:
                result = module.CommitInfo(f"{module.constants.ENDPOINT}/trial/trial/commit/0", "", "", "0")
            return api.run_as_future(lambda: result) if kwargs.get("run_as_future") else result

        return answer

    for name in [name for name in vars(module.HfApi) if name.startswith(_HUB_WRITES + _HUB_WRITES_TOO)]:
        setattr(module.HfApi, name, skipped(name))
        if hasattr(module, name):  # `huggingface_hub.upload_file` is a method of one shared HfApi
            setattr(module, name, getattr(module.api, name))


PATCHES: dict[str, Callable[[Any], None]] = {
    "wandb": _wandb,
    "neptune": _neptune,
    "swanlab": lambda module: _force(module, "init", mode="disabled"),
    "comet_ml": _comet,
    "mlflow.tracking._tracking_service.utils": _mlflow_uri,
    "mlflow.tracking.client": _mlflow_client,
    "mlflow.tracking.fluent": _mlflow_ids,
    "huggingface_hub.hf_api": _hub,
}
"""What to do to each of these modules, as soon as it has been imported."""

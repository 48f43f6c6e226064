"""Stopping a trial run before it changes an object store, where no private copy can be made. Reading is allowed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import paritylab_trial as trial

_READS = ("GET", "HEAD", "OPTIONS")


def _refuse_writes(owner: Any, name: str, store: str, writes: Callable[..., bool]) -> None:
    """`writes` gets the arguments of the method through which the library sends every request."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if writes(*args, **kwargs):
            sys.audit("paritylab.upload")  # after the last step, this ends the run without an error
            trial.stop(
                f"It was about to write to or delete from {store}, which would change your real data. For the check, "
                "let it save to a local folder, where its writes are private."
            )
        return original(*args, **kwargs)

    setattr(owner, name, guarded)


def _changes_s3(client: Any, operation_name: str, *_: Any, **__: Any) -> bool:
    service = client.meta.service_model
    is_query = operation_name == "SelectObjectContent"  # a POST that only reads
    return (
        service.service_name == "s3"
        and not is_query
        and service.operation_model(operation_name).http["method"] not in _READS
    )


def _changes_gcs(session: Any, method: str, url: str, *_: Any, **__: Any) -> bool:
    return method.upper() not in _READS and any(part in url for part in ("/storage/v1", "storage.googleapis.com"))


def _changes_azure(pipeline: Any, request: Any, **_: Any) -> bool:
    return request.method not in _READS and "x-ms-version" in request.headers


PATCHES: dict[str, Callable[[Any], None]] = {
    "botocore.client": lambda module: _refuse_writes(module.BaseClient, "_make_api_call", "S3", _changes_s3),
    "aiobotocore.client": lambda module: _refuse_writes(module.AioBaseClient, "_make_api_call", "S3", _changes_s3),
    "google.auth.transport.requests": lambda module: _refuse_writes(
        module.AuthorizedSession, "request", "Google Cloud Storage", _changes_gcs
    ),
    "gcsfs.core": lambda module: _refuse_writes(
        module.GCSFileSystem,
        "_request",
        "Google Cloud Storage",
        lambda _, method, *a, **k: method.upper() not in _READS,
    ),
    "azure.core.pipeline._base": lambda module: _refuse_writes(module.Pipeline, "run", "Azure Storage", _changes_azure),
    "azure.core.pipeline._base_async": lambda module: _refuse_writes(
        module.AsyncPipeline, "run", "Azure Storage", _changes_azure
    ),
}
"""What to do to each of these modules, as soon as it has been imported."""

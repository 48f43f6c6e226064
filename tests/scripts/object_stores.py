"""Given a local URL and a library: reads an object, then trains if told when to upload, then writes or deletes one."""

import asyncio
import contextlib
import sys

URL, LIBRARY, *WHEN = sys.argv[1:]
S3 = {"endpoint_url": URL, "region_name": "made-up", "aws_access_key_id": "made", "aws_secret_access_key": "up"}


def with_botocore():
    import botocore.session

    client = botocore.session.get_session().create_client("s3", **S3)
    return lambda: client.get_object(Bucket="runs", Key="a"), lambda: client.put_object(
        Bucket="runs", Key="a", Body=b""
    )


def with_aiobotocore():
    import aiobotocore.session

    async def call(name):
        async with aiobotocore.session.get_session().create_client("s3", **S3) as client:
            await getattr(client, name)(Bucket="runs", Key="a")

    return lambda: asyncio.run(call("head_object")), lambda: asyncio.run(call("delete_object"))


def with_google():
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    blob = (
        storage.Client("made-up", AnonymousCredentials(), client_options={"api_endpoint": URL}).bucket("runs").blob("a")
    )
    return blob.exists, lambda: blob.upload_from_string("")


def with_gcsfs():
    from gcsfs.core import GCSFileSystem

    files = GCSFileSystem(project="made-up", token="anon", endpoint_url=URL)
    return lambda: files.cat_file("runs/a"), lambda: files.pipe_file("runs/a", b"")


def with_azure():
    from azure.storage.blob import BlobClient

    blob = BlobClient(f"{URL}/account", "runs", "a", retry_total=0)
    return blob.exists, blob.delete_blob


read, write = globals()[f"with_{LIBRARY}"]()
with contextlib.suppress(Exception):  # the test's server answers with no real object
    read()
if WHEN:
    import torch

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if WHEN == ["each-step"]:
            write()
write()

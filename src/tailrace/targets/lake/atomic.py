"""Writes a small file whole, and on request only if it is absent. Arrow's file systems can do neither.

Each cloud's own library does it, because that signs in by all the ways that Arrow does for the other files. obstore
alone reads no AWS profile, and needs these same libraries for Azure's and Google's default credentials.
"""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tailrace.drivers.storage import Access, Storage

Put = Callable[[str, bytes, bool], bool]
"""Takes a path, the content and whether to overwrite. Returns False if a file was in the way."""


def putter(storage: Storage) -> Put:
    """Imports the cloud's library at once, and connects at the first call."""
    by_scheme = {"file": _local, "s3": _s3, "az": _azure, "gs": _gcs, "hdfs": _hdfs}
    return by_scheme[storage.scheme](storage)


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        flush(path.parent)


def _draft_name() -> str:
    return f".{secrets.token_hex(8)}"


def is_draft(name: str) -> bool:
    return re.fullmatch(r"\.[0-9a-f]{16}", name) is not None


def _local(storage: Storage) -> Put:
    def put(name: str, content: bytes, overwrite: bool) -> bool:
        path = Path(name)
        make_folder(path.parent)
        draft = path.with_name(_draft_name())
        try:
            draft.write_bytes(content)
            flush(draft)
            if overwrite:
                draft.replace(path)
            else:
                # Unlike a rename, a link fails if the name is taken.
                os.link(draft, path)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        flush(path.parent)
        return True

    return put


def _s3(storage: Storage) -> Put:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    @lru_cache(maxsize=1)
    def client(access: Access) -> Any:
        session = boto3.Session(access.access_key, access.secret_key, region_name=access.region)
        return session.client("s3", endpoint_url=access.endpoint, config=Config(retries={"max_attempts": 1}))

    def put(path: str, content: bytes, overwrite: bool) -> bool:
        bucket, _, key = path.partition("/")
        condition = {} if overwrite else {"IfNoneMatch": "*"}
        try:
            client(storage.access).put_object(Bucket=bucket, Key=key, Body=content, **condition)
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"].get("Code") == "PreconditionFailed":
                return False
            raise storage.explain(error) from error
        return True

    return put


def _azure(storage: Storage) -> Put:
    from azure.core.exceptions import AzureError, ResourceExistsError
    from azure.identity import DefaultAzureCredential
    from azure.storage.blob import BlobServiceClient

    @lru_cache(maxsize=1)
    def client(access: Access) -> Any:
        key = {"account_name": access.access_key or "", "account_key": access.secret_key or ""}
        credential = key if access.secret_key else access.sas_token or DefaultAzureCredential()
        return BlobServiceClient(access.endpoint or "", credential, retry_total=0)

    def put(path: str, content: bytes, overwrite: bool) -> bool:
        container, _, name = path.partition("/")
        try:
            client(storage.access).get_blob_client(container, name).upload_blob(content, overwrite=overwrite)
        except AzureError as error:
            if isinstance(error, ResourceExistsError) and not overwrite:
                return False
            raise storage.explain(error) from error
        return True

    return put


def _gcs(storage: Storage) -> Put:
    from google.api_core.exceptions import GoogleAPIError, PreconditionFailed
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage import Client

    @cache
    def client() -> Any:
        endpoint = storage.access.endpoint or ""
        nobody: Callable[[], Any] = AnonymousCredentials
        credentials = nobody() if endpoint.startswith("http://") else None
        return Client(None, credentials, client_options={"api_endpoint": endpoint} if endpoint else None)

    def put(path: str, content: bytes, overwrite: bool) -> bool:
        bucket, _, key = path.partition("/")
        try:
            blob = client().bucket(bucket).blob(key)
            blob.upload_from_string(content, if_generation_match=None if overwrite else 0, retry=None)
        except PreconditionFailed:
            return False
        except (GoogleAPIError, GoogleAuthError) as error:
            raise storage.explain(error) from error
        return True

    return put


def _hdfs(storage: Storage) -> Put:
    def put(path: str, content: bytes, overwrite: bool) -> bool:
        files = storage.files
        parent = path.rpartition("/")[0]
        files.create_dir(parent)
        draft = f"{parent}/{_draft_name()}"
        is_placed = False
        try:
            with files.open_output_stream(draft, compression=None) as stream:
                stream.write(content)
            if overwrite:
                files.move(draft, path)
                is_placed = True
            else:
                is_placed = files.handler.move_if_absent(draft, path)
        finally:
            if not is_placed:
                with suppress(OSError):
                    files.delete_file(draft)
        return is_placed

    return put

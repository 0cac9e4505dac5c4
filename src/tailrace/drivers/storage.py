"""A folder on local disk, S3, Azure, GCS or HDFS, as one of Arrow's file systems. Importing this loads no driver."""

import errno
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import Field

from tailrace.drivers.error_codes import without_names
from tailrace.model.connector import Options, require_no_options
from tailrace.model.errors import TailraceError, Transient, UsageError, how_to_install
from tailrace.model.secrets import conceal, current

_DENIED = re.compile(
    r"ACCESS_?DENIED|INVALID_?ACCESS_?KEY|SIGNATURE_?DOES_?NOT_?MATCH|Authoriz|Authenticat|Forbidden"
    r"|PERMISSION.DENIED|credentials",
    re.IGNORECASE,
)
_NO_BUCKET = re.compile(
    r"NO_?SUCH_?BUCKET|InvalidBucketName|ContainerNotFound|(bucket|container) does not exist", re.IGNORECASE
)
_CODE = re.compile(r"AWS Error ([A-Z_]+)\b(?<!UNKNOWN)|Azure Error: \[(\w+)\]|<Code>(\w+)</Code>")
"""Arrow and the Delta library give the service's code only inside their messages."""
_PATH = re.compile(r"'[^'<>]*/[^'<>]*'|[^\s<>]*/[^\s<>]*")
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENOENT)
_OLD_KEY_SECONDS = 30


class StorageOptions(Options):
    """All optional: without them, each cloud's usual variables, files and machine identity are used."""

    endpoint: str | None = Field(None, pattern=r"^https?://[^/\s]+")
    """For S3-compatible stores, private endpoints and emulators."""
    region: str | None = None
    access_key: str | None = None
    """S3's access key id, or the name of the Azure storage account."""
    secret_key: str | None = None
    """S3's secret access key, or the key of the Azure storage account."""


@dataclass(frozen=True)
class Access:
    """The options, completed from the environment."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = None
    sas_token: str | None = None
    token: str | None = None
    """S3's session token, or an access token for GCS. Only a catalog gives one."""


class Storage:
    """Nothing connects until `files` is used. Use it inside `errors()`, with paths from `path`.

    The URL is file:///absolute, file://relative (to `folder`), s3://bucket/path, az://container/path,
    az://container@account/path, gs://bucket/path or hdfs://namenode:port/path.
    """

    def __init__(self, url: str, options: StorageOptions, folder: Path = Path()) -> None:
        scheme, _, rest = url.partition("://")
        self.url = url.rstrip("/")
        self.scheme = scheme.lower()
        self.host, _, path = rest.partition("/")
        self.bucket = self.host
        account = ""
        if self.scheme == "file":
            require_no_options(url, "Write %3F for a ? in a folder's name.")
            local = folder / unquote(f"/{path}" if self.host == "localhost" else rest)
            self.root = os.path.normpath(local.absolute())
        elif self.scheme == "hdfs":
            self.root = "/" + path.strip("/")
        else:
            if self.scheme == "az":
                self.bucket, _, account = self.host.partition("@")
            self.root = f"{self.bucket}/{path.strip('/')}".rstrip("/")
        remote = self.scheme != "file"
        if not rest or (remote and self.scheme != "hdfs" and not re.fullmatch(r"[\w.-]+", self.bucket)):
            example = f"{self.scheme}://bucket/path" if remote else "file:///absolute/path"
            raise UsageError(f"{url} names no folder.", f"Write {example}. Credentials go beside `url`, not in it.")
        if remote and ("?" in rest or {"", ".", ".."} & set(self.root.strip("/").split("/")[1:])):
            fix = "Leave out `?`, `..` and `//`. Options such as `endpoint` and `region` go beside `url`."
            raise UsageError(f"{url} is not a plain path.", fix)
        self._given = _access(self.scheme, options, account.partition(".")[0])
        self._latest = self._given
        self._opened: tuple[Access, Any] | None = None
        self._retries_denials_until = -math.inf
        for secret in (self._given.secret_key, self._given.sas_token):
            conceal(secret or "")

    @property
    def access(self) -> Access:
        """The keys may have been rotated, so a client serves only while this stays the same."""
        given = self._given
        access = replace(given, access_key=current(given.access_key), secret_key=current(given.secret_key))
        if access != self._latest:
            self._latest = access
            self._retries_denials_until = math.inf
        return access

    def use(self, access: Access) -> None:
        """Replaces what the options and the environment gave."""
        self._given = access
        self._latest = access

    def path(self, *parts: str) -> str:
        """Returns what `files` calls a file under the root."""
        return "/".join([self.root.rstrip("/"), *parts]) or "/"

    @property
    def files(self) -> Any:
        """A `pyarrow.fs.FileSystem`."""
        access = self.access
        if self._opened is None or self._opened[0] != access:
            self._opened = (access, self._open(access))
        return self._opened[1]

    def _open(self, access: Access) -> Any:
        from pyarrow import fs

        place = urlsplit(access.endpoint or "")
        match self.scheme:
            case "s3":
                # Arrow does not follow a redirect to the bucket's own region.
                region = access.region or ("us-east-1" if access.endpoint else fs.resolve_s3_region(self.bucket))
                return fs.S3FileSystem(
                    access_key=access.access_key,
                    secret_key=access.secret_key,
                    session_token=access.token,
                    region=region,
                    scheme=place.scheme or None,
                    endpoint_override=place.netloc or None,
                    connect_timeout=10,
                    request_timeout=60,
                    allow_delayed_open=True,
                    tls_ca_file_path=os.environ.get("AWS_CA_BUNDLE"),
                )
            case "az":
                # Arrow puts the account before an authority that starts with a dot, and otherwise in the path.
                authority = place.netloc.removeprefix(access.access_key or "") or None
                return fs.AzureFileSystem(
                    access.access_key,
                    account_key=access.secret_key,
                    # Arrow appends the signature to the URL as it is.
                    sas_token=access.sas_token and f"?{access.sas_token.removeprefix('?')}",
                    blob_storage_authority=authority,
                    dfs_storage_authority=authority and authority.replace(".blob.", ".dfs."),
                    blob_storage_scheme=place.scheme or None,
                    dfs_storage_scheme=place.scheme or None,
                )
            case "gs":
                return fs.GcsFileSystem(
                    anonymous=place.scheme == "http" and not access.token,
                    access_token=access.token,
                    # Arrow wants to know, although whoever gave the token replaces it in time.
                    credential_token_expiration=datetime.now(UTC) + timedelta(hours=1) if access.token else None,
                    scheme=place.scheme or None,
                    endpoint_override=place.netloc or None,
                    retry_time_limit=timedelta(seconds=30),
                )
            case "hdfs":
                try:
                    from tailrace.drivers.hdfs import Hdfs
                except ModuleNotFoundError as error:
                    message = f"HDFS needs the module {error.name}, which is not installed."
                    raise UsageError(message, how_to_install("hdfs")) from error
                return fs.PyFileSystem(Hdfs(self.host))
        return fs.LocalFileSystem()

    def is_being_written(self, path: str) -> bool:
        """Only HDFS shows a file that is unfinished without also showing that it changes."""
        return self.scheme == "hdfs" and bool(self.files.handler.is_being_written(path))

    @contextmanager
    def errors(self) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (OSError, ArrowException) as error:
            # What a cloud's library throws arrives as the plain ArrowException. Its subclasses are about data.
            if not isinstance(error, OSError) and type(error) is not ArrowException:
                raise
            raise self.explain(error) from error

    def explain(self, error: Exception) -> TailraceError:
        """Turns a failed request, from any library, into one of our kinds of error."""
        reason = " ".join(str(error).split())[:600]
        message = f"{self.url}: {reason}"
        if self.scheme == "file":
            if getattr(error, "errno", None) in _PASSING:
                return Transient(message)
            return TailraceError(message, "Name a folder that this user may use.")
        status, code = _status_and_code(error)
        if status == 429 or status >= 500:
            return Transient(message)
        # A table may well be named `authorizations`, so the message counts only if there is no code.
        reason = code or without_names(_PATH.sub("", reason))
        if _NO_BUCKET.search(reason):
            return TailraceError(f"{self.url}: there is no bucket or container {self.bucket}.", "Create it first.")
        if (status in (401, 403) or _DENIED.search(reason)) and not self._may_have_used_old_key():
            return TailraceError(message, "Check the credentials, and what they may do under this path.")
        return Transient(message)

    def _may_have_used_old_key(self) -> bool:
        """Open files and tables keep the key that they began with, so the first denials after a rotation may pass."""
        _ = self.access  # Reading it notices a rotation.
        now = time.monotonic()
        self._retries_denials_until = min(self._retries_denials_until, now + _OLD_KEY_SECONDS)
        return now < self._retries_denials_until


def _status_and_code(error: Exception) -> tuple[int, str]:
    """Returns the HTTP status and the service's own code, as far as the library tells them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # boto3
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
    in_message = " ".join("".join(groups) for groups in _CODE.findall(str(error)))
    return getattr(response, "status_code", None) or 0, getattr(error, "error_code", None) or in_message


def _access(scheme: str, options: StorageOptions, account: str) -> Access:
    match scheme:
        case "s3":
            return _s3_access(options)
        case "az":
            return _azure_access(options, account)
        case "gs":
            return _gcs_access(options)
    return Access()


def _s3_access(options: StorageOptions) -> Access:
    if (options.access_key is None) != (options.secret_key is None):
        raise UsageError("Give both `access_key` and `secret_key`, or neither.")
    endpoint = options.endpoint or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    region = options.region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    return Access(endpoint, region, options.access_key, options.secret_key)


def _azure_access(options: StorageOptions, account_in_url: str) -> Access:
    """Azure's variables are read here, because neither Arrow nor the Delta library reads a connection string."""
    connection = {}
    for pair in os.getenv("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        name, _, value = pair.partition("=")
        connection[name.strip().lower()] = value
    account = (
        account_in_url
        or options.access_key
        or connection.get("accountname")
        or os.getenv("AZURE_STORAGE_ACCOUNT")
        or os.getenv("AZURE_STORAGE_ACCOUNT_NAME")
    )
    if not account:
        fix = "Write az://container@account/path, or set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING."
        raise UsageError("The Azure storage account is not named.", fix)
    if connection.get("accountname", account) != account:
        # The connection string is for another account.
        connection = {}

    suffix = connection.get("endpointsuffix", "core.windows.net")
    endpoint = options.endpoint or connection.get("blobendpoint") or f"https://{account}.blob.{suffix}"
    if not urlsplit(endpoint).netloc.startswith(f"{account}."):
        # An emulator has the account in the path, and not in the host's name.
        server = endpoint.rstrip("/").removesuffix(f"/{account}")
        endpoint = f"{server}/{account}"

    key = (
        options.secret_key
        or connection.get("accountkey")
        or os.getenv("AZURE_STORAGE_KEY")
        or os.getenv("AZURE_STORAGE_ACCOUNT_KEY")
    )
    if key and (len(key) % 4 or not re.fullmatch("[A-Za-z0-9+/]+={0,2}", key)):
        raise UsageError(f"The key of the Azure storage account {account} is not base64.", "Copy it again, whole.")
    token = None
    if not key:
        token = connection.get("sharedaccesssignature") or os.getenv("AZURE_STORAGE_SAS_TOKEN")
    return Access(endpoint.rstrip("/"), access_key=account, secret_key=key, sas_token=token)


def _gcs_access(options: StorageOptions) -> Access:
    endpoint = options.endpoint or os.getenv("STORAGE_EMULATOR_HOST")
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    return Access(endpoint)

"""Signs in to an org and calls its REST API, within its daily limit."""

import json
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx
import jwt

from tailrace.drivers import links
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Stopped, TableError, TailraceError, Transient, UsageError
from tailrace.model.secrets import conceal, current
from tailrace.sources.salesforce import SalesforceOptions

API = "/services/data/v62.0/"

_PROBE_SECONDS = 300
"""Past the reserve, one call this often learns whether calls have become free."""
_PASSING = ("QUERY_TIMEOUT", "INVALID_QUERY_LOCATOR", "UNABLE_TO_LOCK_ROW", "SERVER_UNAVAILABLE", "LIMIT_EXCEEDED")
_LASTING = (401, 413, 414, 431)
"""The sign-in or the size of the request is at fault, even where no error code says so."""
_PASSING_SIGN_IN = ("rate_limit_exceeded", "temporarily_unavailable", "unknown_error")


class Refused(TableError):
    """The org will not answer this one request."""

    code = ""


@dataclass(frozen=True)
class Login:
    token: str = field(repr=False)
    instance: str
    org: str


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self._options: SalesforceOptions = endpoint.options
        self._host = ""
        with suppress(ValueError):
            parts = urlsplit(endpoint.url)
            if parts.hostname and parts.port != 0 and not (parts.username or parts.path.strip("/") or parts.query):
                self._host = parts.netloc
        if not self._host:
            fix = "Write salesforce://DOMAIN.my.salesforce.com, with client_id and the other options beside `url`."
            raise UsageError("The URL of the source is not valid.", fix)
        self.ca_file = endpoint.folder / self._options.ca_file if self._options.ca_file else None
        for secret in (self._options.client_secret, self._options.refresh_token, self._options.private_key):
            conceal(secret)
        self._login: Login | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._called_at = 0.0
        self._clock: tuple[datetime, float] | None = None
        self.usage: tuple[int, int] | None = None
        """The org's calls in the last 24 hours, and its limit."""

    @cached_property
    def _http(self) -> httpx.Client:
        try:
            trust = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else True
        except OSError as error:
            raise UsageError(f"Cannot read `ca_file` {self.ca_file}: {error.strerror}.") from error
        timeout = httpx.Timeout(180, connect=15)
        return httpx.Client(verify=trust, timeout=timeout, event_hooks={"request": [links.watch_request]})

    def login(self, expired: Login | None = None) -> Login:
        with self._lock:
            if self._login is None or self._login is expired:
                response = self._send("POST", f"https://{self._host}/services/oauth2/token", data=self._grant())
                answer = decode(response) if "json" in response.headers.get("content-type", "") else {}
                self._require_accepted(response, answer)
                conceal(answer["access_token"])
                self._login = Login(answer["access_token"], answer["instance_url"], answer["id"].split("/")[-2])
            return self._login

    def _require_accepted(self, response: httpx.Response, answer: Mapping[str, Any]) -> None:
        if response.is_error or not str(answer.get("instance_url")).startswith("https://"):
            message = f"Salesforce refused the sign-in: {answer.get('error_description') or response.status_code}."
            if answer.get("error") in _PASSING_SIGN_IN:
                raise Transient(message)
            fix = "Check the URL, which must be the org's My Domain, and the app's keys and OAuth flows."
            raise TailraceError(message, fix)
        refresh_token = current(self._options.refresh_token)
        if refresh_token and answer.get("refresh_token") not in (None, refresh_token):
            fix = "Sign in by `client_secret` alone, or by `user` and `private_key`."
            raise TailraceError("The app rotates refresh tokens, so `refresh_token` could serve only once.", fix)

    def _grant(self) -> dict[str, str]:
        options = self._options
        if options.private_key:
            is_test = ".sandbox." in self._host or ".scratch." in self._host
            audience = f"https://{'test' if is_test else 'login'}.salesforce.com"
            claims = {"iss": options.client_id, "sub": options.user, "aud": audience, "exp": int(time.time()) + 170}
            try:
                assertion = jwt.encode(claims, current(options.private_key), "RS256")
            except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
                fix = "Give an unencrypted one, as in `private_key: ${file:server.key}`."
                raise UsageError("`private_key` is not an RSA private key in PEM form.", fix) from None
            return {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        grant = {"grant_type": "refresh_token" if options.refresh_token else "client_credentials"}
        keys = {key: current(getattr(options, key)) for key in ("client_id", "client_secret", "refresh_token")}
        return grant | {key: value for key, value in keys.items() if value}

    def _send(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        self.pause(0)
        try:
            response = self._http.request(method, url, **arguments)
        except (httpx.TransportError, httpx.DecodingError, RuntimeError) as error:
            message = f"Cannot reach Salesforce at {urlsplit(url).netloc}: {error or type(error).__name__}"
            if "CERTIFICATE_VERIFY" in message:
                raise TailraceError(message, "Behind a proxy that inspects TLS, give its `ca_file`.") from error
            raise Transient(message, "Check the source's URL and the network.") from error
        if response.status_code >= 500 or response.status_code == 429:
            raise Transient(f"Salesforce answered HTTP {response.status_code}.")
        return response

    def call(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, **arguments: Any
    ) -> httpx.Response:
        """`path` is under the API's root, unless it starts with a slash."""
        if (spent := self.spent()) and time.monotonic() - self._called_at < _PROBE_SECONDS:
            raise spent
        login = None
        for _ in range(2):  # A token does not say when it expires.
            login = self.login(login)
            self._called_at = time.monotonic()
            url = login.instance + (path if path.startswith("/") else API + path)
            response = self._send(
                method, url, headers={"Authorization": f"Bearer {login.token}", **(headers or {})}, **arguments
            )
            if response.status_code != 401:
                break
        if found := re.search(r"(?<![\w-])api-usage=(\d+)/(\d+)", response.headers.get("Sforce-Limit-Info", "")):
            self.usage = int(found[1]), int(found[2])
        if "date" in response.headers:
            self._clock = parsedate_to_datetime(response.headers["date"]), time.monotonic()
        if response.is_error:
            raise _failure(response)
        return response

    def spent(self) -> Transient | None:
        if not self.usage or self.usage[0] < (1 - self._options.api_reserve) * self.usage[1]:
            return None
        message = f"The org has made {self.usage[0]:,} of its {self.usage[1]:,} API calls for 24 hours, so we wait."
        return Transient(message, "Raise `poll`, take fewer objects, or lower `api_reserve`.")

    def get(self, path: str, **parameters: str) -> Any:
        return decode(self.call("GET", path, params=parameters or None))

    def query(self, soql: str) -> Iterator[list[dict[str, Any]]]:
        """Pages of records, those in the recycle bin too."""
        page = self.get("queryAll", q=soql)
        yield page["records"]
        while not page["done"]:
            page = self.get(page["nextRecordsUrl"])
            yield page["records"]

    def now(self) -> datetime:
        """By the org's clock, or a little behind it."""
        if not self._clock:
            self.get("limits")
        if not self._clock:
            raise TailraceError("Salesforce's answers have no Date header, so its clock is unknown.")
        shown, at = self._clock
        return datetime.fromtimestamp(int(shown.timestamp() + time.monotonic() - at), shown.tzinfo)

    def pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Stopped

    def close(self) -> None:
        self._closed.set()
        if "_http" in vars(self):
            self._http.close()


def decode(response: httpx.Response) -> Any:
    try:
        return json.loads(response.content, parse_float=Decimal)
    except ValueError:
        raise Transient(f"Salesforce's answer (HTTP {response.status_code}) is not JSON.") from None


def _failure(response: httpx.Response) -> TailraceError:
    code = ""
    reason = ""
    with suppress(ValueError, LookupError, TypeError):
        code = response.json()[0]["errorCode"]
        reason = " ".join(response.json()[0]["message"].split())
    message = f"Salesforce reports {code or f'HTTP {response.status_code}'}: {reason}".rstrip(": ")
    if not code and response.status_code not in _LASTING:
        # The org names its own refusals. This one, such as 406 or 420, is from a server in front of it.
        return Transient(message)
    if code.endswith(_PASSING):
        return Transient(message, "Its limits count the last 24 hours." if "LIMIT" in code else "")
    if response.status_code == 401 or (code.startswith("API_") and code.endswith(("DISABLED", "DISABLED_FOR_ORG"))):
        return TailraceError(message, "Give the app's user the API Enabled permission, and the app the api scope.")
    refused = Refused(message)
    refused.code = code
    return refused

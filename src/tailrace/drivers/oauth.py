"""OAuth's client credentials: trades a client's id and secret for a token, and renews it before it expires."""

import ssl
import threading
import time
from dataclasses import dataclass

import httpx

from tailrace.drivers import links
from tailrace.model.errors import TailraceError, Transient
from tailrace.model.secrets import conceal, current

_MARGIN_SECONDS = 300
"""A token is replaced so long before it expires, or halfway through its life if that is later."""
_PASSING = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)


@dataclass(frozen=True)
class Issuer:
    url: str
    name: str
    """What messages call it."""
    fix_address: str
    fix_refusal: str
    tls: ssl.SSLContext | bool = True


class ClientCredentials:
    def __init__(self, issuer: Issuer, client_id: str, client_secret: str, scope: str | None) -> None:
        self._issuer = issuer
        self._client_id = client_id
        self._client_secret = client_secret
        self._scope = scope
        self._token = ""
        self._renew_at = 0.0
        self._lock = threading.Lock()

    def token(self) -> str:
        with self._lock:
            if not self._token or time.time() >= self._renew_at:
                self._renew()
            return self._token

    def discard_token(self) -> None:
        """A server can withdraw a token before its time."""
        with self._lock:
            self._token = ""

    def _renew(self) -> None:
        issuer = self._issuer
        response = self._request()
        status = f"HTTP {response.status_code}"
        if response.is_redirect or (response.is_client_error and response.status_code not in _PASSING):
            raise TailraceError(f"{issuer.name} refused the client's id and secret ({status}).", issuer.fix_refusal)
        try:
            answer = response.json()
            token = str(answer["access_token"])
            # An issuer need not say how long its token lasts. Such a token is used once.
            seconds = float(answer.get("expires_in", 0))
        except (ValueError, KeyError, TypeError):
            raise Transient(f"{issuer.name} gave no token ({status}).", issuer.fix_address) from None
        conceal(token)
        self._token = token
        self._renew_at = time.time() + max(seconds - _MARGIN_SECONDS, seconds / 2)

    def _request(self) -> httpx.Response:
        issuer = self._issuer
        form = {"grant_type": "client_credentials"}
        if self._scope:
            form["scope"] = self._scope
        credentials = (current(self._client_id), current(self._client_secret))
        try:
            with httpx.Client(timeout=30, verify=issuer.tls, event_hooks={"request": [links.watch_request]}) as client:
                return client.post(issuer.url, data=form, auth=credentials)
        except (httpx.RequestError, httpx.InvalidURL) as error:
            is_lasting = isinstance(error, httpx.InvalidURL) or "CERTIFICATE_VERIFY_FAILED" in str(error)
            kind = TailraceError if is_lasting else Transient
            raise kind(f"{issuer.name} cannot be reached: {error}.", issuer.fix_address) from error

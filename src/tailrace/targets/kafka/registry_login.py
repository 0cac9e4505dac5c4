"""From the options after `schema.registry.` to an HTTP client that is signed in to the Schema Registry."""

import ssl
from collections.abc import Generator, Mapping
from functools import cached_property

import httpx

from tailrace.drivers.oauth import ClientCredentials, Issuer
from tailrace.model.errors import UsageError
from tailrace.model.secrets import current

_USER = "basic.auth.user.info"
_TOKEN = "bearer.auth.token"
_ISSUER = "bearer.auth.issuer.endpoint.url"
_CLIENT_ID = "bearer.auth.client.id"
_CLIENT_SECRET = "bearer.auth.client.secret"
_SCOPE = "bearer.auth.scope"
_HEADERS = {
    "bearer.auth.logical.cluster": "target-sr-cluster",
    "bearer.auth.identity.pool.id": "Confluent-Identity-Pool-Id",
}
_AUTHORITY = "ssl.ca.location"
_TLS = (_AUTHORITY, "ssl.certificate.location", "ssl.key.location", "ssl.key.password")
_OPTIONS = (_USER, _TOKEN, _ISSUER, _CLIENT_ID, _CLIENT_SECRET, _SCOPE, *_HEADERS, *_TLS)
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"


class Login(httpx.Auth):
    def __init__(self, url: str, options: Mapping[str, str]) -> None:
        self._url = url
        self._options = options
        if unknown := sorted(set(options) - set(_OPTIONS)):
            fix = f"After schema.registry. may come: {', '.join(_OPTIONS)}."
            raise UsageError(f"There is no option schema.registry.{unknown[0]}.", fix)
        _require_web_address("schema_registry", url)
        self._uses_oauth = any(name in options for name in (_ISSUER, _CLIENT_ID, _CLIENT_SECRET, _SCOPE))
        if self._uses_oauth:
            self._require_oauth_alone_and_whole()

    def _require_oauth_alone_and_whole(self) -> None:
        for name in (_ISSUER, _CLIENT_ID, _CLIENT_SECRET):
            if not self._options.get(name):
                fix = f"OAuth needs {_ISSUER}, {_CLIENT_ID} and {_CLIENT_SECRET}."
                raise UsageError(f"The option schema.registry.{name} is missing.", fix)
        _require_web_address(f"schema.registry.{_ISSUER}", self._options[_ISSUER])
        if self._options.get(_USER) or self._options.get(_TOKEN) or "@" in self._url:
            message = "The Schema Registry has OAuth's options, and also a password or a fixed token."
            raise UsageError(message, "Keep one way to sign in.")

    def client(self) -> httpx.Client:
        option = self._options.get
        headers = {"Content-Type": _MEDIA_TYPE, "Accept": f"{_MEDIA_TYPE}, application/json"}
        headers |= {header: self._options[name] for name, header in _HEADERS.items() if option(name)}
        try:
            tls = ssl.create_default_context(cafile=option(_AUTHORITY))
            if certificate := option("ssl.certificate.location"):
                tls.load_cert_chain(certificate, option("ssl.key.location"), option("ssl.key.password", ""))
            return httpx.Client(base_url=self._url, auth=self, headers=headers, verify=tls, timeout=30)
        except (OSError, httpx.InvalidURL, UnicodeError) as error:
            fix = "Check `schema_registry` and the files of the schema.registry.ssl options."
            raise UsageError(f"Cannot set up the Schema Registry's client: {error}.", fix) from error

    @cached_property
    def _credentials(self) -> ClientCredentials:
        options = self._options
        # The issuer may be a public service beside a private registry, so it is trusted under either authority.
        tls = ssl.create_default_context()
        if authority := options.get(_AUTHORITY):
            tls.load_verify_locations(authority)
        issuer = Issuer(
            url=options[_ISSUER],
            name=f"The Schema Registry's token issuer at {options[_ISSUER]}",
            fix_address=f"Check schema.registry.{_ISSUER}. A private authority goes in schema.registry.{_AUTHORITY}.",
            fix_refusal=f"Check schema.registry.{_CLIENT_ID}, and the secret, the scope and the issuer beside it.",
            tls=tls,
        )
        return ClientCredentials(issuer, options[_CLIENT_ID], options[_CLIENT_SECRET], options.get(_SCOPE))

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        if not self._uses_oauth:
            yield self._with_fixed_login(request)
            return
        response = yield _with_token(request, self._credentials.token())
        if response.status_code == httpx.codes.UNAUTHORIZED:
            self._credentials.discard_token()
            yield _with_token(request, self._credentials.token())

    def _with_fixed_login(self, request: httpx.Request) -> httpx.Request:
        options = current(dict(self._options))
        user, _, password = options.get(_USER, "").partition(":")
        if not user:
            url = httpx.URL(current(self._url))
            user = url.username
            password = url.password
        if user or password:
            return next(httpx.BasicAuth(user, password).auth_flow(request))
        if token := options.get(_TOKEN):
            return _with_token(request, token)
        return request

    @property
    def fix_refusal(self) -> str:
        if self._uses_oauth or self._options.get(_TOKEN):
            return f"Check what the token permits. Confluent Cloud also needs schema.registry.{' and '.join(_HEADERS)}."
        return f"Give credentials in its URL, as schema.registry.{_USER}, or by OAuth."


def _with_token(request: httpx.Request, token: str) -> httpx.Request:
    request.headers["Authorization"] = f"Bearer {token}"
    return request


def _require_web_address(name: str, url: str) -> None:
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"`{name}` is {url}, which is not an http:// or https:// URL.")

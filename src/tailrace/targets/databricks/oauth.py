"""Signs a service principal in to Databricks with its client id and secret."""

from collections.abc import Callable

from tailrace.drivers.oauth import ClientCredentials, Issuer


class ServicePrincipal:
    """It is what the connector calls a credentials provider."""

    def __init__(self, workspace: str, client_id: str, client_secret: str) -> None:
        issuer = Issuer(
            url=f"https://{workspace}/oidc/v1/token",
            name=f"Databricks at {workspace}",
            fix_address="Check the host in its URL.",
            fix_refusal="Check `client_id`, and that `client_secret` is the principal's OAuth secret, unexpired.",
        )
        self._credentials = ClientCredentials(issuer, client_id, client_secret, scope="all-apis")

    def auth_type(self) -> str:
        return "oauth-m2m"

    def __call__(self) -> Callable[[], dict[str, str]]:
        return self.headers

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._credentials.token()}"}

"""Signs in to Amazon MSK by IAM, with tokens from AWS's own signer."""

from typing import Any

from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
from botocore.exceptions import BotoCoreError, ClientError

from tailrace.model.errors import TailraceError, Transient


class IamLogin:
    def __init__(self, region: str) -> None:
        self._region = region
        self._has_signed = False

    def settings(self) -> dict[str, Any]:
        return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": self._token}

    def _token(self, _configuration: str | None) -> tuple[str, float]:
        """Returns a token and its expiry. The client's own thread asks again before that, even while the task idles."""
        try:
            token, expiry_ms = generate_auth_token(self._region)
        except (AttributeError, ValueError) as error:
            # This is how the signer fails when AWS's chain of credentials comes up empty.
            raise self._failure("AWS's SDK found no credentials") from error
        except (BotoCoreError, ClientError) as error:
            raise self._failure(str(error).rstrip(".")) from error
        self._has_signed = True
        return token, expiry_ms / 1000

    def _failure(self, reason: str) -> TailraceError:
        # Credentials that were there a while ago come from a service that is likely to answer again.
        kind = Transient if self._has_signed else TailraceError
        fix = "Give the machine an IAM role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        return kind(f"Cannot sign in to Amazon MSK: {reason}.", fix)

"""The gateway's own refusals, in the shape that OpenAI's and Anthropic's clients both parse."""

import math

import msgspec

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class GatewayError(Exception):
    """A refusal, raised where it is found, and sent to the client as a status or an event."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        # Messages quote the client's text, which need not be valid Unicode.
        self.message = message.encode(errors="replace").decode()
        self.param = param
        self.retry_after_s = retry_after_s

    def naming(self, shown: str, instead_of: str) -> "GatewayError":
        message = self.message.replace(f"'{instead_of}'", f"'{shown}'")
        return GatewayError(
            self.status, self.code, message, param=self.param, retry_after_s=self.retry_after_s
        )

    @property
    def details(self) -> dict[str, str | None]:
        default_type = "api_error" if self.status >= 500 else "invalid_request_error"
        is_own_type = self.code == "insufficient_quota"  # As OpenAI has it.
        return {
            "message": self.message,
            "type": self.code if is_own_type else _ERROR_TYPES.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"type": "error", "error": self.details})

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"content-type", b"application/json")]
        if self.retry_after_s is not None:
            headers.append((b"retry-after", b"%d" % max(1, math.ceil(self.retry_after_s))))
        elif self.status == 429:
            # OpenAI's and Anthropic's clients would otherwise try again at once.
            headers.append((b"x-should-retry", b"false"))
        if self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers


def bad_request(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(400, "invalid_request", message, param=param)


def unavailable(code: str, message: str, retry_after_s: float = 1.0) -> GatewayError:
    return GatewayError(503, code, message, retry_after_s=retry_after_s)


INTERNAL_ERROR = GatewayError(500, "internal_error", "The gateway failed. Its log has this id.")

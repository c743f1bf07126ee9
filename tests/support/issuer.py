"""An OpenID issuer on loopback."""

import json
import secrets
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.file_servers import Web

AUDIENCE = "tokenyard"


class Issuer(Web):
    def __init__(self):
        super().__init__()
        self.is_down = False
        self.rotate()

    def rotate(self):
        self.key, self.key_id = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex(4)

    def token(self, **claims):
        claims = {"iss": self.url, "aud": AUDIENCE, "exp": int(time.time()) + 3600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, self.key, "ES256", {"kid": self.key_id})

    def answer(self, request):
        if self.is_down:
            return 503, {}, b""
        if request.path == "/keys":
            public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
            return 200, {}, json.dumps({"keys": [public | {"kid": self.key_id}]}).encode()
        return 200, {}, json.dumps({"issuer": self.url, "jwks_uri": f"{self.url}/keys"}).encode()

"""Where a pool's Redis is, and how to prove who is who."""

import base64
import os
import re
import ssl
from dataclasses import field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable

DEFAULT_PREFIX = "edgepool:"
_FORM = "redis://:PASSWORD@HOST:PORT, as `edgepool broker` prints it"


@immutable
class Address:
    """Its `str` and `repr` hold no secret. `url` and `server_url` hold the password.

    `certificate` is the broker's own, in DER form, and is then the only one trusted.
    """

    host: str
    port: int
    password: str | None = field(default=None, repr=False)
    user: str | None = None
    database: int = 0
    prefix: str = DEFAULT_PREFIX
    tls: bool = False
    certificate: bytes | None = field(default=None, repr=False)
    authorities: str | None = None

    @classmethod
    def of(cls, url: str | os.PathLike[str] | None) -> Self:
        """From a URL, from a file that holds one, or else from EDGEPOOL_URL."""
        if not (url := url or os.environ.get("EDGEPOOL_URL")):
            raise InputError(
                "No pool was named. Start one with `edgepool broker`, and give the URL that it "
                "prints as --pool or in EDGEPOOL_URL."
            )
        text = os.fspath(url).strip()
        try:
            if "://" not in text:
                text = Path(text).read_text(encoding="utf-8-sig").strip()
            return cls._parsed(text)
        except OSError as error:
            raise InputError(
                f"The pool is neither a URL nor a file that can be read ({error.strerror}). "
                f"Write {_FORM}."
            ) from None
        except (ValueError, ssl.SSLError):  # The error may quote the password.
            raise InputError(
                f"The pool's URL is malformed or cut short. Write {_FORM}. "
                "Its only options are prefix, cert and ssl_ca_certs."
            ) from None

    @classmethod
    def _parsed(cls, text: str) -> Self:
        parts = urlsplit(text)
        query = dict(parse_qsl(parts.query))
        prefix, pinned = query.pop("prefix", DEFAULT_PREFIX), query.pop("cert", "")
        authorities = query.pop("ssl_ca_certs", None)
        certificate = base64.urlsafe_b64decode(pinned + "==") or None
        schemes = ("rediss",) if certificate or authorities else ("redis", "rediss")
        if parts.scheme not in schemes or not parts.hostname or query:
            raise ValueError
        if not re.fullmatch(r"[\w:.-]+", prefix):
            raise ValueError
        if certificate:
            ssl.create_default_context(cadata=certificate)
        return cls(
            parts.hostname,
            parts.port or 6379,
            parts.password and unquote(parts.password),
            unquote(parts.username) if parts.username else None,
            int(parts.path.strip("/") or 0),
            prefix,
            parts.scheme == "rediss",
            certificate,
            authorities,
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def server_url(self) -> str:
        """Without edgepool's own options, as other Redis clients take it."""
        user, password = (quote(text or "", safe="") for text in (self.user, self.password))
        login = f"{user}:{password}@" if user or password else ""
        return f"{'rediss' if self.tls else 'redis'}://{login}{self}/{self.database}"

    @property
    def url(self) -> str:
        options = {
            "prefix": self.prefix if self.prefix != DEFAULT_PREFIX else None,
            "cert": self.certificate and base64.urlsafe_b64encode(self.certificate).rstrip(b"="),
            "ssl_ca_certs": self.authorities,
        }
        query = urlencode({name: value for name, value in options.items() if value})
        return self.server_url + (f"?{query}" if query else "")

    @property
    def tls_options(self) -> dict[str, Any]:
        """For redis-py and Celery. A pinned certificate identifies the broker at any address."""
        if not self.tls:
            return {}
        options = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": not self.certificate}
        if self.certificate:
            return {**options, "ssl_ca_data": self.certificate, "redis_connect_func": self._log_in}
        return {**options, "ssl_ca_certs": self.authorities}

    def _log_in(self, connection: Any) -> None:
        """Sends the password only to the holder of the pinned certificate.

        redis-py always trusts the system's authorities too, so its handshake does not prove that.
        It has no public way to the peer's certificate. If `_sock` goes, no password is sent.
        """
        import redis

        if connection._sock.getpeercert(binary_form=True) != self.certificate:
            raise redis.ConnectionError(
                "[CERTIFICATE_VERIFY_FAILED] verify failed: it is not the one in the URL"
            )
        connection.on_connect()

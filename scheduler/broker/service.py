"""`edgepool broker`: a Redis with safe settings, and the secrets that it keeps in its folder."""

import datetime
import fcntl
import ipaddress
import logging
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil

from edgepool.ops.errors import Error, InputError, Refused
from edgepool.ops.files import atomic_write
from edgepool.ops.limits import machine_memory
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.broker.recovery import recover
from edgepool.scheduler.broker.server import checked_program, start_server
from edgepool.scheduler.errors import Unreachable
from edgepool.scheduler.units import megabytes

T = TypeVar("T")
log = logging.getLogger("edgepool")
_SHARE_OF_MEMORY = 0.4
"""Redis forks to rewrite its append-only file, which may double its memory for a while."""
_FILE_GROWTH = 4
"""The file grows to twice its last rewrite, and the next is written beside it."""
_LEAST_MEMORY = 2**24
_REWRITE_FROM_BYTES = 2**28


@contextmanager
def broker(
    data: Path, port: int, lan: bool, host: str | None, memory: int | None
) -> Iterator[tuple[Address, Link, subprocess.Popen[bytes]]]:
    """Gives the pool's address, a link and Redis's process, once that has loaded its data."""
    checked_program()
    with _locked(data):
        port = _checked_port(port, lan)
        recover(data)
        password = _secret(
            data / "password", lambda: secrets.token_hex(16).encode(), _read_password
        )
        local = Address("127.0.0.1", port, password)
        settings = {"requirepass": local.password, **_storage(data, memory)}
        if lan:
            pem = data.resolve() / "broker.pem"
            certificate = _secret(pem, new_certificate, _read_certificate)
            local = replace(local, tls=True, certificate=certificate)
            settings |= {"port": 0, "tls-port": port, "tls-auth-clients": "no"}
            settings |= {"bind": "0.0.0.0", "tls-cert-file": pem, "tls-key-file": pem}
        else:
            settings |= {"port": port, "bind": local.host}
        server = start_server(settings, sys.stderr)
        try:
            with closing(Link(local)) as link:
                _wait_for(server, link)
                name = host or (_lan_address() if lan else local.host)
                yield replace(local, host=name), link, server
        finally:
            server.terminate()
            server.wait()


def write_secret(path: Path, content: bytes) -> None:
    with atomic_write(path, 0o600, exclusive=True) as file:
        file.write(content)


@contextmanager
def _locked(data: Path) -> Iterator[None]:
    os.umask(0o077)  # Redis's own files hold users' rows.
    try:
        data.mkdir(parents=True, exist_ok=True)
        lock = (data / "lock").open("w")
    except OSError as error:
        raise InputError(
            f"Cannot keep data in {data}: {error.strerror}. Name another --data."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"Another broker uses {data}. Stop it, or name another --data.") from None
        yield


def _checked_port(port: int, lan: bool) -> int:
    """Port 0 becomes a free one. A Redis whose broker was just killed may need a moment to go."""
    deadline = time.monotonic() + 1
    while True:
        try:
            with socket.create_server(("0.0.0.0" if lan else "127.0.0.1", port)) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            if time.monotonic() > deadline:
                cause = os.strerror(error.errno or 0)
                raise Refused(
                    f"Cannot listen on port {port}: {cause}. Name another --port."
                ) from None
        time.sleep(0.05)


def _secret(path: Path, make: Callable[[], bytes], read: Callable[[Path], T]) -> T:
    """Reads the file, which is made if it is missing. `read` raises ValueError if it is damaged."""
    if path.exists():
        try:
            return read(path)
        except ValueError:
            copy = path.replace(path.with_name(f"{path.name}.damaged"))
            log.warning(
                "%s is damaged, as after a power cut, and was moved to %s. A new one is made, so "
                "the pool's URL changes: give the new URL to every worker. Jobs are kept.",
                *(path, copy),
            )
    write_secret(path, make())
    return read(path)


def _read_password(path: Path) -> str:
    password = path.read_text(encoding="utf-8").rstrip("\0").strip()
    if not (password and password.isprintable()):
        raise ValueError
    return password


def _storage(data: Path, memory: int | None) -> dict[str, object]:
    held = sum(path.stat().st_size for path in data.glob("appendonlydir/*"))
    disk = shutil.disk_usage(data).free + held
    if disk < _FILE_GROWTH * _LEAST_MEMORY:
        raise Refused(f"{data} has only {megabytes(disk)} free. Make room, or name another --data.")
    wanted = memory or int(_SHARE_OF_MEMORY * machine_memory())
    limit = min(wanted, disk // _FILE_GROWTH)
    if limit < wanted:
        log.warning(
            "%s has %s free, so the pool holds %s.", data, megabytes(disk), megabytes(limit)
        )
    return {
        "dir": data.resolve(),
        "maxmemory": limit,
        "appendonly": "yes",
        "appendfsync": "everysec",
        "auto-aof-rewrite-min-size": min(limit, _REWRITE_FROM_BYTES),
    }


def _read_certificate(path: Path) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path)
    except ssl.SSLError:
        raise ValueError from None
    return ssl.PEM_cert_to_DER_cert(path.read_text().partition("-----BEGIN PRIVATE")[0])


def new_certificate() -> bytes:
    """With its key. It is valid at any date, because boards often boot without a clock."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edgepool")])
    lifetime = datetime.datetime(1950, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *lifetime).sign(
        key, None
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + secret


def _lan_address() -> str:
    """The first address of this machine that others may reach. Bridges for containers go last."""
    links = psutil.net_if_stats()
    found = [
        (name.startswith(("docker", "br-", "virbr")), address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and name in links and links[name].isup
        if not ipaddress.ip_address(address.address).is_loopback
    ]
    return min(found, key=lambda entry: entry[0])[1] if found else socket.gethostname()


def _wait_for(server: subprocess.Popen[bytes], link: Link) -> None:
    while server.poll() is None:
        try:
            link.command("DBSIZE")  # Redis refuses this while it loads.
            return
        except Unreachable:
            time.sleep(0.02)
    raise Error(f"Redis stopped with the code {server.returncode}. Its own words are above.")

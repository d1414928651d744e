"""TLS with client certificates, in front of a server on loopback that speaks plain HTTP/2."""

import datetime
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import hpack
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hyperframe.frame import Frame, HeadersFrame

_PREFACE_BYTES, _FRAME_HEAD_BYTES = 24, 9


def _write_certificates(directory):
    """Write `ca.pem`, and `own.pem` with `own.key`, which both the client and the server use."""
    pem, now = serialization.Encoding.PEM, datetime.datetime.now(datetime.UTC)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "own")}
    for name, key in keys.items():
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
            .sign(keys["ca"], hashes.SHA256())
        )
        (directory / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (directory / "own.key").write_bytes(keys["own"].private_bytes(pem, *form))


def _authorizations(sent):
    decoder, at = hpack.Decoder(), _PREFACE_BYTES
    while at + _FRAME_HEAD_BYTES <= len(sent):
        frame, length = Frame.parse_frame_header(memoryview(sent[at : at + _FRAME_HEAD_BYTES]))
        at += _FRAME_HEAD_BYTES + length
        if isinstance(frame, HeadersFrame) and at <= len(sent):
            frame.parse_body(memoryview(sent[at - length : at]))
            yield dict(decoder.decode(frame.data)).get("authorization")


@contextmanager
def tls_front(directory, address):
    """Yield the TLS port, and the set of `authorization` headers that requests have carried."""
    _write_certificates(directory)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=directory / "ca.pem")
    context.load_cert_chain(directory / "own.pem", directory / "own.key")
    context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
    context.set_alpn_protocols(["h2"])
    heard = set()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection(address.split(":")) as server,
            ):
                sent = b""
                while True:
                    source = select.select([client, server], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client:
                        sent += data
                        heard.update(_authorizations(sent))
                    (server if source is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as front:
        front.daemon_threads = True
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            yield front.server_address[1], heard
        finally:
            front.shutdown()

"""The artifact store: uploading attachments, and watching transfers.

A client sends a file in pieces, because the daemon may not have permission to read the file itself.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields
from tallynode.wire.artifacts import Offset, Ref, UploadProgress

MAX_READ_BYTES = 4 << 20  # The most bytes of a result that one reply holds.


class ArtifactRef(AdminRequest):
    """Names an artifact by the hash of its contents."""

    ref: Ref


class BeginUpload(ArtifactRef):
    """Reserves space for an artifact of `size` bytes."""

    size: Annotated[int, Meta(ge=0, le=2**62)]


class UploadPiece(ArtifactRef):
    """Writes `data`, which travels as the request's body, at `offset`."""

    offset: Offset
    data: bytes = b""


class ByteRange(AdminRequest, kw_only=True):
    """A part of a result. Without `length`, it is everything from `offset` to the end."""

    offset: Offset = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ_BYTES)] | None = None


class TransferView(Struct):
    """An artifact that is being sent to a provider or fetched from one."""

    peer: str
    task_id: str
    direction: Literal["send", "fetch"]
    done: int
    size: int


class StoreUsage(Struct):
    """How full the artifact store is, and which transfers are in progress."""

    files: int
    bytes: int
    max_bytes: int
    transfers: list[TransferView]


USAGE = Endpoint(
    "GET", "/v1/artifacts", NoFields, StoreUsage, "The store's usage, and transfers in progress."
)
BEGIN = Endpoint(
    "POST",
    "/v1/artifacts/begin",
    BeginUpload,
    UploadProgress,
    "Reserve space for a file to attach.",
)
PIECE = Endpoint(
    "PUT", "/v1/artifacts/piece", UploadPiece, UploadProgress, "Write the body into the file."
)
SEAL = Endpoint(
    "POST",
    "/v1/artifacts/seal",
    ArtifactRef,
    UploadProgress,
    "Verify the file's hash, and sync it.",
)

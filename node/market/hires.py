"""What an agent does with a hire at any market: it checks the hire and fetches its files."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from blake3 import blake3

from tallynode.config.tokens import Assets
from tallynode.journal.admissions import Terms
from tallynode.journal.values import LOCAL
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.artifacts.transfer import PIECE_BYTES
from tallynode.node.artifacts.upload import Uploader
from tallynode.node.provider.provider import Provider
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin.market_requests import MAX_INLINE_BYTES
from tallynode.wire.admin.market_views import Artifact, EntryView
from tallynode.wire.artifacts import digest_of, ref_of

RESTORED = "The node was restored from a backup, and this task may have run since. Hire again."

# Takes an entry's number, an offset and a length, and returns that piece of the entry's file.
FetchPiece = Callable[[int, int, int], Awaitable[Artifact]]


class UnusableHire(Exception):
    """The service cannot take the hire. The message is for the client."""


def price_of(terms: Terms) -> int:
    return terms.price.units if terms.price else 0


def price_notice(terms: Terms, assets: Assets, network: str | None, asset: str | None) -> str:
    price = price_of(terms)
    shown = assets.show(network, asset, price) if network and asset else price
    return f"This agent's price is {shown}."


def brief_of(task_id: str, text: str, terms: Terms, refs: Sequence[str] = ()) -> Brief:
    return Brief(task_id, text, tuple(refs), (), terms.offer.service_id, terms.offer.revision)


def objection(text: str, terms: Terms, refs: Sequence[str] = ()) -> str | None:
    """Return why the service cannot take this text and these files, or None."""
    # A brief with a market task's id is invalid, so that no peer can take such an id. The other
    # checks still apply, and are made with another id of the same length.
    brief = brief_of("market-0123456789abcdef", text, terms, refs)
    return reasons.out_of_bounds(brief, terms.offer.bounds) or reasons.invalid_brief(brief)


def client_files(client: str, thread: Iterable[EntryView]) -> list[EntryView]:
    return [entry for entry in thread if entry.author == client and entry.artifact_name]


async def require_preflight(provider: Provider, brief: Brief, terms: Terms) -> None:
    """Raise UnusableHire if the service objects to the brief, or NoAnswer if it cannot say yet."""
    if (why := await provider.admission.preflight(LOCAL, brief, terms, None)) is not None:
        raise UnusableHire(reasons.shorten(why) or "The service refuses this.")


class HireInputs:
    """Copies the files of a hire into this node's artifact store, as the inputs of a run."""

    def __init__(self, store: ArtifactStore, uploader: Uploader) -> None:
        self._store = store
        self._uploader = uploader

    async def brief(
        self, run_id: str, text: str, terms: Terms, files: Sequence[EntryView], fetch: FetchPiece
    ) -> Brief:
        """Store the run's inputs, and return the run's brief. Raises UnusableHire or Refused."""
        limit = terms.executor_spec.max_attachment_bytes
        if why := objection(text, terms, [ref_of("0" * 64)] * len(files)):
            raise UnusableHire(why)
        if any((file.artifact_bytes or 0) > limit for file in files):
            raise UnusableHire(f"This agent takes files of at most {limit} bytes.")
        brief = brief_of(run_id, text, terms, [await self._copy(file, fetch) for file in files])
        if files:
            await self._uploader.attach(brief, [file.artifact_name or "" for file in files])
        return brief

    async def _copy(self, file: EntryView, fetch: FetchPiece) -> str:
        """Read the whole file even if the store has it, so that a hash alone gives no access."""
        store, size = self._store, file.artifact_bytes or 0
        if (digest := digest_of((await fetch(file.number, 0, 0)).ref)) is None:
            return ref_of(await store.keep((await fetch(file.number, 0, MAX_INLINE_BYTES)).data))
        try:
            await store.begin(digest, size)
        except Refused as error:
            raise UnusableHire(f"This agent cannot store the files: {error}") from None
        hasher = blake3()
        for offset in range(0, size, PIECE_BYTES):
            data = (await fetch(file.number, offset, PIECE_BYTES)).data
            hasher.update(data)
            await store.write(LOCAL, digest, offset, data)
        if hasher.hexdigest() != digest or not (await store.seal(LOCAL, digest)).whole:
            raise UnusableHire(f"The file {file.artifact_name!r} is damaged.")
        return ref_of(digest)

"""What this node sells now, and on which terms."""

from collections.abc import Callable, Sequence

from tallynode.config.errors import ConfigError
from tallynode.config.model import Audience, Config, Price, Service
from tallynode.journal.admissions import Admission, ExecutorSpec, Terms
from tallynode.journal.values import Money
from tallynode.node.executors.launcher import Program
from tallynode.node.provider.programs import program_of
from tallynode.wire.a2a import advert, bodies, reasons
from tallynode.wire.a2a.bodies import MAX_REPLY_BYTES
from tallynode.wire.a2a.documents import Bounds, Brief, Offer, capability
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import evm, funding, mock
from tallynode.wire.payments.terms import write_terms
from tallynode.wire.payments.x402 import Requirements

_PAYMENT_TIMEOUT_SECS = 60  # x402 demands the field; Net does not use it.


def _template(identity: Identity, price: Price) -> bytes:
    requirements = Requirements(
        scheme=mock.SCHEME if price.network == mock.NETWORK else evm.SCHEME,
        network=price.network,
        amount=str(price.amount),
        asset=price.asset,
        pay_to=price.pay_to or str(identity.node_id),
        max_timeout_seconds=_PAYMENT_TIMEOUT_SECS,
        extra=dict(price.extra) or None,
    )
    return encode(requirements)


def _pricing_terms(identity: Identity, service: Service) -> str:
    templates = tuple(_template(identity, price) for price in service.prices)
    return write_terms(identity.entity_id, capability(identity.node_id, service.id), templates)


def terms_of(identity: Identity, service: Service) -> Terms:
    prices = [Money(it.network, it.asset, str(it.amount)) for it in service.prices]
    return Terms(
        offer=Offer(
            service_id=service.id,
            revision=service.revision,
            description=service.description,
            pricing_terms=_pricing_terms(identity, service) if prices else None,
            bounds=Bounds(
                max_prompt_bytes=service.max_prompt_bytes,
                max_context_refs=service.max_context_refs,
                max_tags=service.max_tags,
                max_tag_bytes=service.max_tag_bytes,
                max_in_flight=service.max_in_flight,
            ),
            reservation_ttl_secs=service.reservation_ttl_secs,
            reservation_retention_secs=service.reservation_retention_secs,
            retention_secs=service.retention_secs,
        ),
        price=prices[0] if prices else None,
        other_prices=tuple(prices[1:]),
        executor_spec=ExecutorSpec(
            executor=service.executor,
            argv=service.argv,
            worker=service.worker,
            directory=str(service.directory),
            preflight=service.preflight,
            timeout_secs=service.timeout_secs,
            max_output_bytes=service.max_output_bytes,
            max_attachment_bytes=service.max_attachment_bytes,
            max_long_prompt_bytes=service.max_long_prompt_bytes,
            max_memory_bytes=service.max_memory_bytes,
            max_reservations_per_peer=service.max_reservations_per_peer,
            refund_on_failure=service.refund_on_failure,
            interrupted_as_failed=service.interrupted_as_failed,
        ),
    )


def _advert(terms: Terms) -> advert.Advert:
    prices = tuple((price.network, price.asset, price.amount) for price in terms.prices)
    return advert.Advert(terms.offer.revision, prices)


def _undescribable(offers: Sequence[Offer]) -> str | None:
    after = None
    for _ in range(bodies.MAX_PAGES):
        page = bodies.page_after(offers, after)
        if len(encode(page)) > MAX_REPLY_BYTES:
            name = page.offers[0].service_id
            return f"the offer of {name!r} fits no reply; shorten its description"
        if (after := page.next) is None:
            return None
    return f"the catalog needs more than the {bodies.MAX_PAGES} pages that Net reads"


class Catalog:
    def __init__(
        self, config: Config, funding_terms: Callable[[Brief], Terms | str | None] | None = None
    ) -> None:
        self._funding_terms = funding_terms
        self.replace(config)

    def replace(self, config: Config) -> None:
        """Raises ConfigError, and then changes nothing."""
        services = config.services
        served = {(s.id, s.revision): terms_of(config.identity, s) for s in services}
        described = {service_id: terms for (service_id, _), terms in served.items()}
        if funding.SERVICE_ID in described:
            raise ConfigError(config.path, "services", f"the id {funding.SERVICE_ID!r} is reserved")
        offers = [described[service_id].offer for service_id in sorted(described)]
        if (cause := _undescribable(offers)) is not None:
            raise ConfigError(config.path, "services", cause)
        self.served, self.offers, self.described = served, offers, described
        self._audiences = {(s.id, s.revision): s.audience for s in services}
        self._programs = {
            terms.executor_spec: program_of(terms.executor_spec) for terms in served.values()
        }
        defaults = [served[s.id, s.revision] for s in services if s.default]
        self._default = defaults[-1] if defaults else None

    @property
    def adverts(self) -> dict[str, str]:
        """The catalog as metadata for this node's announcement, where other nodes search it."""
        return advert.write(
            (offer.service_id, _advert(self.described[offer.service_id])) for offer in self.offers
        )

    @property
    def programs(self) -> frozenset[Program]:
        return frozenset(self._programs.values())

    def program(self, recipe: ExecutorSpec) -> Program:
        return self._programs.get(recipe) or program_of(recipe)

    def resolve(self, brief: Brief) -> Terms | str:
        """The terms on which a new brief is taken, or the reason why it is not."""
        if brief.service is None and self._default is not None:
            terms = self._default
        elif brief.service == funding.SERVICE_ID and self._funding_terms is not None:
            if not isinstance(offered := self._funding_terms(brief), Terms):
                return offered or reasons.no_service(brief.service)
            terms = offered
        elif brief.service not in self.described:
            return reasons.no_service(brief.service)
        elif (found := self.served.get((brief.service, brief.revision or ""))) is not None:
            terms = found
        else:
            current = self.described[brief.service].offer.revision
            return reasons.stale_revision(brief.revision, current)
        return reasons.out_of_bounds(brief, terms.offer.bounds) or terms

    def audiences(self, offer: Offer) -> list[Audience]:
        """Its own and the described revision's, so that an old revision is no way round a list."""
        if (described := self.described.get(offer.service_id)) is None:
            return []
        keys = (offer.service_id, offer.revision), (offer.service_id, described.offer.revision)
        return [self._audiences[key] for key in keys if key in self._audiences]

    def current(self, admission: Admission) -> Terms:
        """For how to run it, never for what was agreed: a moved script must not fail paid work."""
        terms = self.served.get((admission.service, admission.revision), admission.terms)
        if terms is None:
            raise LookupError(f"task {admission.task_id!r} is {admission.phase} and has no terms")
        return terms

    def most_in_flight(self, admission: Admission) -> int:
        """The widest limit under which any slot of its service may have been given out."""
        terms = [t for (name, _), t in self.served.items() if name == admission.service]
        return max(t.offer.bounds.max_in_flight for t in (*terms, admission.terms) if t)

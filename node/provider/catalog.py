"""The catalog: which services this node sells now, and on which terms."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.model import Audience, Config, Price, Service
from tallynode.journal.admissions import Admission, ExecutorSpec, Terms
from tallynode.journal.values import Money
from tallynode.node.executors.launcher import Program
from tallynode.node.provider.manual_refunds import is_paid_to_wallet, manual_refunds
from tallynode.node.provider.programs import VALIDATOR, catalog_programs, program_of
from tallynode.node.provider.sandboxes import NodeFiles
from tallynode.wire.a2a import advert, bodies, reasons
from tallynode.wire.a2a.bodies import MAX_REPLY_BYTES
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import Bounds, Brief, Offer, capability
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import evm, funding, mock, prepaid, rates
from tallynode.wire.payments.terms import read_terms, write_terms
from tallynode.wire.payments.x402 import Requirements, read_requirements

FUNDING_RETENTION_SECS = 7 * 86_400  # A funding that is not submitted in this time is refunded.
MAX_OPEN_FUNDINGS = 1024
MAX_OPEN_FUNDINGS_PER_PEER = 16

_PAYMENT_TIMEOUT_SECS = 60  # x402 requires this field, and Net does not use it.


def _rate(price: Price) -> rates.Rate | None:
    if not (price.per_kib or price.metered):
        return None
    return rates.Rate(str(price.amount), str(price.per_kib), price.metered)


def _fixed_amount(service: Service, price: Price) -> str:
    """Return what Net is offered: the price of the longest prompt that Net may send."""
    rate = _rate(price)
    return str(rate.amount_for(service.max_prompt_bytes) if rate else price.amount)


def _template(identity: Identity, service: Service, price: Price) -> bytes:
    """Return a price as x402 requirements, which a requester copies into its quote request."""
    extra: dict[str, object] = dict(price.extra)
    if rate := _rate(price):
        extra[rates.EXTRA_KEY] = rate
    requirements = Requirements(
        scheme=mock.SCHEME if price.network == mock.NETWORK else evm.SCHEME,
        network=price.network,
        amount=_fixed_amount(service, price),
        asset=price.asset,
        pay_to=price.pay_to or str(identity.node_id),
        max_timeout_seconds=_PAYMENT_TIMEOUT_SECS,
        extra=extra or None,
    )
    return encode(requirements)


def _pricing_terms(identity: Identity, service: Service) -> str:
    templates = tuple(_template(identity, service, price) for price in service.prices)
    return write_terms(identity.entity_id, capability(identity.node_id, service.id), templates)


def terms_of(identity: Identity, service: Service) -> Terms:
    """Return a configured service as the terms that are offered and stored with each task."""
    prices = [
        Money(each.network, each.asset, _fixed_amount(service, each)) for each in service.prices
    ]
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
            service=service.id,
            sandbox=service.sandbox,
            writable=tuple(map(str, service.writable)),
            env=service.env,
            env_file=str(service.env_file) if service.env_file else None,
            timeout_secs=service.timeout_secs,
            max_output_bytes=service.max_output_bytes,
            max_attachment_bytes=service.max_attachment_bytes,
            max_long_prompt_bytes=service.max_long_prompt_bytes,
            max_memory_bytes=service.max_memory_bytes,
            max_reservations_per_peer=service.max_reservations_per_peer,
            max_slots_per_peer=service.max_slots_per_peer,
            refund_on_failure=service.refund_on_failure,
            refund_unresolved_after_secs=service.refund_unresolved_after_secs,
            max_refunded_secs=service.max_refunded_secs,
            max_refunded_secs_per_peer=service.max_refunded_secs_per_peer,
            may_buy=service.may_buy,
            interrupted_as_failed=service.interrupted_as_failed,
        ),
    )


def funding_terms(identity: Identity, service_id: str, price: Price, prompt_bytes: int) -> Terms:
    """Return the terms of a task that pays into a balance. Its revision is its amount."""
    service = Service(
        id=service_id,
        revision=str(price.amount),
        price=price,
        executor="command",
        argv=(),  # A funding task starts no process.
        directory=Path(),
        reservation_retention_secs=FUNDING_RETENTION_SECS,
        retention_secs=FUNDING_RETENTION_SECS,
        max_in_flight=MAX_OPEN_FUNDINGS,
        max_reservations_per_peer=MAX_OPEN_FUNDINGS_PER_PEER,
        max_prompt_bytes=prompt_bytes,
        max_context_refs=0,
        max_tags=0,
    )
    return terms_of(identity, service)


def _prepaid_prices(config: Config) -> dict[tuple[str, str], Price]:
    """Return a price for each asset in which this node keeps balances, by network and asset.

    Real money must arrive in the node's own wallet, where it can be set aside and sent back.
    """
    found = {}
    for service in config.services if config.accept_prepaid else ():
        for price in service.prices:
            asset = config.assets.find(price.network, price.asset)
            if price.network == mock.NETWORK or (
                asset and asset.is_eip3009 and asset.rpc_url and is_paid_to_wallet(config, price)
            ):
                found[price.network, price.asset.lower()] = price
    return found


def _advert(terms: Terms, service: Service) -> advert.Advert:
    prices = tuple((price.network, price.asset, price.amount) for price in terms.prices)
    each_rate = tuple(map(_rate, service.prices))
    return advert.Advert(terms.offer.revision, prices, each_rate if any(each_rate) else ())


def _paging_problem(offers: Sequence[Offer]) -> str | None:
    """Return the reason why `net.a2a.describe` could not list these offers, if there is one."""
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
    """The terms of every configured service.

    Several revisions of a service can be `served` at once. Only the last of them in the config is
    `described` to requesters. On a node that has a market, `market_terms` gives the terms of a
    task that funds a profile.
    """

    def __init__(
        self, config: Config, market_terms: Callable[[Brief], Terms | str | None] | None = None
    ) -> None:
        self._market_terms = market_terms
        self.replace(config)

    def replace(self, config: Config) -> None:
        """Take the services of a new config. If this raises ConfigError, nothing has changed."""
        services = config.services
        served = {
            (service.id, service.revision): terms_of(config.identity, service)
            for service in services
        }
        described = {service_id: terms for (service_id, _), terms in served.items()}
        for reserved in (funding.SERVICE_ID, *prepaid.BUILT_IN_SERVICES):
            if reserved in described:
                raise ConfigError(config.path, "services", f"the id {reserved!r} is reserved")
        offers = [described[service_id].offer for service_id in sorted(described)]
        if (cause := _paging_problem(offers)) is not None:
            raise ConfigError(config.path, "services", cause)
        self.served, self.offers, self.described = served, offers, described
        self._services = {(service.id, service.revision): service for service in services}
        self._refunded_by_hand = {
            (manual.service.id, manual.service.revision) for manual in manual_refunds(config)
        }
        self.assets = config.assets
        self._identity = config.identity
        self._prepaid_prices = _prepaid_prices(config)
        self._node_files = NodeFiles(config)
        self._programs = catalog_programs(served.values(), self._node_files)
        defaults = [served[service.id, service.revision] for service in services if service.default]
        self._default = defaults[-1] if defaults else None

    @property
    def adverts(self) -> dict[str, str]:
        """The catalog as metadata for this node's announcement, where other nodes search it."""
        summary = advert.write(
            (name, _advert(terms, self._services[name, terms.offer.revision]))
            for name, terms in sorted(self.described.items())
        )
        about = {offer.service_id: offer.description for offer in self.offers if offer.description}
        return advert.with_descriptions(summary, about)

    @property
    def programs(self) -> frozenset[Program]:
        needs_validator = any(self.is_typed(terms) for terms in self.served.values())
        return frozenset((*self._programs.values(), *[VALIDATOR] * needs_validator))

    def is_typed(self, terms: Terms) -> bool:
        worker = terms.executor_spec.worker
        return bool(worker and worker.typed) or self.configured_schema(terms.offer) is not None

    def configured_schema(self, offer: Offer) -> str | None:
        service = self._services.get((offer.service_id, offer.revision))
        return service.input_schema if service else None

    def details(self, service_id: str) -> OfferDetails | None:
        """Return what a requester can learn about the described revision, beside its offer."""
        if (terms := self.described.get(service_id)) is None:
            return None
        spec = terms.executor_spec
        # Such a refund is owed in any case, but only one that the daemon can send is promised.
        can_refund = (service_id, terms.offer.revision) not in self._refunded_by_hand
        return OfferDetails(
            revision=terms.offer.revision,
            refund_on_failure=spec.refund_on_failure and can_refund,
            refund_unresolved_after_secs=spec.refund_unresolved_after_secs if can_refund else None,
            max_long_prompt_bytes=spec.max_long_prompt_bytes,
            max_attachment_bytes=spec.max_attachment_bytes,
            max_output_bytes=spec.max_output_bytes,
            timeout_secs=spec.timeout_secs,
            typed=self.is_typed(terms),
        )

    def program(self, spec: ExecutorSpec) -> Program:
        return self._programs.get(spec) or program_of(spec, self._node_files)

    def resolve(self, brief: Brief) -> Terms | str:
        """Return the terms on which a new brief is admitted, or the reason for refusing it."""
        if brief.service is None and self._default is not None:
            terms = self._default
        elif brief.service == funding.SERVICE_ID and self._market_terms is not None:
            if not isinstance(offered := self._market_terms(brief), Terms):
                return offered or reasons.no_service(brief.service)
            terms = offered
        elif brief.service == prepaid.TOP_UP:
            if isinstance(top_up := self.top_up_terms(brief), str):
                return top_up
            terms = top_up
        elif brief.service not in self.described:
            return reasons.no_service(brief.service)
        elif (found := self.served.get((brief.service, brief.revision or ""))) is not None:
            terms = found
        else:
            current = self.described[brief.service].offer.revision
            return reasons.stale_revision(brief.revision, current)
        return reasons.out_of_bounds(brief, terms.offer.bounds) or terms

    def top_up_terms(self, brief: Brief) -> Terms | str:
        """Return the terms of a top-up of a prepaid balance, or the reason for refusing it."""
        network, asset = prepaid.top_up_asset(brief)
        if (sold := self._prepaid_prices.get((network, asset.lower()))) is None:
            return "this node keeps no prepaid balance in that asset"
        if (amount := funding.amount_in(brief.revision or "")) is None:
            return funding.BAD_AMOUNT
        price = Price(sold.network, sold.asset, amount, sold.pay_to, sold.extra)
        return funding_terms(self._identity, prepaid.TOP_UP, price, prepaid.MAX_PROMPT_BYTES)

    def prepaid_payee(self, network: str, asset: str) -> str | None:
        """Return the payee of the prices that a balance in this asset can pay, if there are any."""
        price = self._prepaid_prices.get((network, asset.lower()))
        return (price.pay_to or str(self._identity.node_id)) if price else None

    def takes_prepaid(self, admission: Admission, price: Money) -> bool:
        """Whether the reservation offers this price, and a balance may pay that price."""
        payee, terms = self.prepaid_payee(price.network, price.asset), admission.terms
        if payee is None or terms is None or price not in terms.prices or not admission.is_sale:
            return False
        template = read_terms(terms.offer.pricing_terms or "").accepts[terms.prices.index(price)]
        return read_requirements(template).pay_to.lower() == payee.lower()

    def audiences(self, offer: Offer) -> list[Audience]:
        """Return the allow lists of this revision and of the described one.

        A caller must satisfy both, so that naming an old revision does not bypass a newer list.
        """
        if (described := self.described.get(offer.service_id)) is None:
            return []
        keys = (offer.service_id, offer.revision), (offer.service_id, described.offer.revision)
        return [self._services[key].audience for key in keys if key in self._services]

    def current(self, admission: Admission) -> Terms:
        """Return the configured terms of an admission's revision, or else the stored ones.

        Use these for how the task runs, so that moving a script does not make paid work fail. What
        was agreed with the requester is always in `admission.terms`.
        """
        terms = self.served.get((admission.service, admission.revision), admission.terms)
        if terms is None:
            raise LookupError(f"task {admission.task_id!r} is {admission.phase} and has no terms")
        return terms

    def highest_max_in_flight(self, admission: Admission) -> int:
        """Return the highest limit under which a slot of this service may have been given out."""
        served = [terms for (name, _), terms in self.served.items() if name == admission.service]
        return max(
            terms.offer.bounds.max_in_flight for terms in (*served, admission.terms) if terms
        )

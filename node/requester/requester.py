"""The buying side of a node. The daemon, the admin routes and the console use only `Requester`.

A purchase is an order, which goes through the steps prepare, purchase and submit, and then waits
for its task to end. The parts that do this work are in the files beside this one:

- `lifecycle.py` has the rules for how an order changes, and `store.py` commits each change.
- `steps.py` performs one step, and `driver.py` performs each next step without being asked.
- `waiting.py` queues the orders of a busy provider, and `dormant.py` checks on unresolved orders.
- `follow.py` follows a running task, and `results.py` fetches the result of one that has ended.
- `provider_client.py` makes the calls to a provider, and `checks.py` checks what comes back.
- `task_end.py` has the three ways in which the requester learns that a task has ended.
- `spend_policy.py` decides what may be paid, and `payer.py` signs a payment on a chain.
- `reconcile.py` asks the chain about doubtful payments and about refunds.
- `selection/` searches the mesh, and chooses the provider for `buy any`.
- `prepaid/` keeps money on account at providers, and pays for tasks from there.
- `task_purchases.py` uses `Requester` to buy on behalf of a task that this node sells.
- `web/` buys from x402 servers on the web.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import trio

from tallynode.config.model import Config
from tallynode.journal import provider_records
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, OrderPhase, WebRequest
from tallynode.journal.provider_records import ProviderRecord
from tallynode.journal.values import LOCAL, SECOND
from tallynode.journal.writer import Journal
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.download import Downloader
from tallynode.node.artifacts.store import ArtifactStore, Content
from tallynode.node.artifacts.transfer import BlobClient, BlobTransfer
from tallynode.node.artifacts.upload import Uploader
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.http import Web
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.requester import events, lifecycle, results, task_end
from tallynode.node.requester.driver import OrderDriver, Retries
from tallynode.node.requester.follow import OrderFollower
from tallynode.node.requester.payer import Payer
from tallynode.node.requester.prepaid.balances import Balances
from tallynode.node.requester.prepaid.steps import AccountSteps
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.receipts import OutcomeReceipts
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refund_notes import refund_note_handler
from tallynode.node.requester.refusals import StepError
from tallynode.node.requester.selection.browse import Browser
from tallynode.node.requester.selection.finder import Finder, ProviderListing, cheapest_first
from tallynode.node.requester.selection.selector import ProviderSelector
from tallynode.node.requester.steps import Steps
from tallynode.node.requester.store import OrderChange, OrderStore
from tallynode.node.requester.waiting import Place, WaitingPurchases
from tallynode.node.requester.web.steps import WebSteps
from tallynode.node.support.aio import detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import extensions
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.admin.orders import Resolution
from tallynode.wire.artifacts import MAX_PROMPT_BYTES, fit_brief, inputs_of, same_inputs
from tallynode.wire.payments import refund

CANCEL_WAIT_SECS = 5.0
_CANCEL_POLL_SECS = 0.05

DETAILS_AT_ONCE = 8


class Requester:
    """Buys tasks from other nodes.

    A step runs in the node's nursery, so the step is finished even if its caller is cancelled.
    When a provider refuses a step, the method returns the order with the cause in `refusal`. When
    this node itself refuses a request, the method raises Refused.

    `on_order_change` is called with the old and the new order after each change is on disk.
    `on_unstored_refusal` is called when the first prepare of an order is refused, because that
    writes nothing to the journal.
    """

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        journal: Journal,
        mesh: Mesh,
        access: Access,
        artifacts: ArtifactStore,
        chains: ChainClients,
        web: Web,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        on_order_change: Callable[[Order | None, Order], None],
        on_unstored_refusal: Callable[[Order], None],
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._artifacts = artifacts
        self._on_order_change = on_order_change
        self._on_unstored_refusal = on_unstored_refusal
        self._mesh = mesh

        self.orders = orders = OrderStore(journal, now_ns, self._orders_committed)
        self.providers = providers = ProviderClients(mesh, config, now_ns, random)
        self.blob_client = BlobClient(mesh)
        self.uploader = Uploader(artifacts, self.blob_client)
        self._downloader = Downloader(artifacts, self.blob_client)
        payer = Payer(config, chains, now_ns)
        reconciler = Reconciler(nursery, orders, providers, config, chains)
        self._receipts = OutcomeReceipts(nursery, mesh)
        self._waiting = waiting = WaitingPurchases(nursery, providers)
        self._web = WebSteps(config, orders, artifacts, web, random)
        account_steps = AccountSteps(config, journal, orders, providers, random)
        self.balances = balances = Balances(nursery, config, orders, providers, account_steps)
        self.steps = Steps(
            config,
            orders,
            providers,
            self.uploader,
            payer,
            reconciler,
            waiting,
            self._web,
            balances,
        )
        self._driver = OrderDriver(
            nursery, orders, self.steps, providers, reconciler, waiting, self._downloader
        )
        self.finder = Finder(mesh, providers)
        self.browser = Browser(mesh, self.finder)
        self._selector = ProviderSelector(
            nursery=nursery,
            journal=journal,
            orders=orders,
            finder=self.finder,
            providers=providers,
            steps=self.steps,
            driver=self._driver,
            config=config,
        )
        handle_notice = task_end.notice_handler(self._driver.task_ended)
        mesh.serve(extensions.ENDED, access.checking_session(handle_notice))
        mesh.serve(refund.SERVICE, refund_note_handler(orders, config))

    def _orders_committed(self, changes: Sequence[OrderChange]) -> None:
        before, order = changes[0][0], changes[-1][1]
        self._selector.order_changed(before, order)
        self._driver.order_changed(order)
        if lifecycle.is_given_up(order) and not (before and lifecycle.is_given_up(before)):
            self._nursery.start_soon(self.steps.release, order.key)
        for old, new in changes:
            self.balances.order_changed(old, new)
            self._receipts.order_changed(old, new)
            self._on_order_change(old, new)

    def mesh_started(self) -> None:
        """Note that the mesh has just started, so that early searches wait for announcements."""
        self.finder.mesh_started()

    def resume(self) -> None:
        """Continue every unfinished order in the journal. Raises JournalUnavailable."""
        for order in self._driver.resume():
            self._selector.resume(order)
        self.balances.resume()

    def start(self) -> None:
        """Start the background task. Call this once, after the first `resume`."""
        self._driver.start()

    def place(self, key: Key) -> Place | None:
        """Return where an order stands in its provider's queue, if it waits for a slot."""
        return self._waiting.place(key)

    def awaits_report(self, order: Order) -> bool:
        """Say whether the order is refunded, and the report of its task's end may still come.

        Unlike `lifecycle.lacks_final_state`, this method also covers a refund note that arrives
        before the reply to the submit. Such an order has no task state yet, so only the driver
        knows that a reply is on its way.
        """
        has_report = order.state is not None and order.state.ended
        is_active = self._driver.next_change(order.key) is not None
        return order.phase is OrderPhase.REFUNDED and is_active and not has_report

    def retries(self, order: Order) -> Retries:
        return self._driver.retries(order)

    # Finding providers.

    async def describe(self, provider: int) -> list[Offer]:
        """Ask a provider for its offers."""
        await self._require_known(provider)
        try:
            offers = await self.providers.get(provider).describe()
        except StepError as error:
            raise Refused(error.refusal.reason, error.refusal.message) from None
        if offers is None:
            why = "the peer has no catalog; if it serves plain tasks, `buy` takes any service name"
            raise Refused("no_catalog", why)
        return offers

    async def details(self, provider: int, offers: Sequence[Offer]) -> dict[str, OfferDetails]:
        """Ask for the rest of the offers' terms, by service id. Unknown terms are left out."""
        client, remaining = self.providers.get(provider), iter(offers)
        found: dict[str, OfferDetails] = {}

        async def ask() -> None:
            with suppress(StepError):
                for offer in remaining:
                    if (details := await client.details(offer)) is not None:
                        found[offer.service_id] = details

        async with trio.open_nursery() as nursery:
            for _ in range(DETAILS_AT_ONCE):
                nursery.start_soon(ask)
        return found

    async def find(self, service: str) -> list[ProviderListing]:
        """List the providers of a service. The listings and their prices are cheapest first."""
        return cheapest_first(await self.finder.find(service), self._config().spend)

    def record_with(self, provider: int, service: str) -> ProviderRecord:
        """Return how the provider has served this node's orders for the service."""
        return self.orders.read(lambda db: provider_records.get(db, provider, service))

    def chosen_key(self, task_id: str) -> Key:
        """Return the key of the order that `buy any` placed for this task id."""
        return self._selector.chosen_key(task_id)

    async def wait_for_choice(self, task_id: str) -> None:
        """Return once `buy any` is not in the middle of choosing a provider for this task id."""
        await self._selector.wait_for_choice(task_id)

    # Buying in one call.

    async def buy(
        self,
        provider: int,
        wanted: Brief,
        *,
        wait: bool,
        max_price: str | None = None,
        max_wait_secs: int | None = None,
        until_question: bool = False,
    ) -> Order:
        """Begin or resume an order, and wait until its task ends.

        Without `wait`, this returns once the task is accepted, or the order is in the provider's
        queue. With `until_question`, this also returns when the task asks a question. Cancelling
        this call ends only the waiting. The daemon continues the order.
        """
        await self._require_known(provider, wanted.task_id)
        drive = self._drive_event(max_price, max_wait_secs)
        return self._report_if_unstored(
            await self._driver.buy(
                provider, wanted, drive, wait=wait, until_question=until_question
            )
        )

    async def buy_any(
        self,
        wanted: Brief,
        *,
        wait: bool,
        max_price: str | None = None,
        max_wait_secs: int | None = None,
        until_question: bool = False,
    ) -> Order:
        """Do what `buy` does, with the cheapest provider that takes the task."""
        drive = self._drive_event(max_price, max_wait_secs)
        return self._report_if_unstored(
            await self._selector.buy(wanted, drive, wait=wait, until_question=until_question)
        )

    async def fetch(
        self, provider: int, brief: Brief, request: WebRequest, *, wait: bool, max_price: str | None
    ) -> Order:
        """Do what `buy` does, with an x402 server on the web."""
        self._driver.require_capacity()
        drive = events.Drive(max_price)
        begin = partial(self._web.begin, provider, brief, request, drive)
        order = await detached(self._nursery, begin)
        if self.orders.find(order.key) is None:
            return self._report_if_unstored(order)
        return await self._driver.buy(provider, brief, drive, wait=wait)

    def _drive_event(self, max_price: str | None, max_wait_secs: int | None) -> events.Drive:
        secs = self._config().max_wait_secs if max_wait_secs is None else max_wait_secs
        if secs is None:
            return events.Drive(max_price)
        return events.Drive(max_price, self.orders.now() + secs * SECOND, secs * SECOND)

    # Buying one step at a time.

    async def prepare(self, provider: int, wanted: Brief) -> Order:
        """Reserve a slot at the provider and get a quote. No money moves."""
        await self._require_known(provider, wanted.task_id)
        order = await detached(self._nursery, partial(self.steps.prepare, provider, wanted))
        return self._report_if_unstored(order)

    async def prepare_any(self, wanted: Brief) -> Order:
        """Do what `prepare` does, with the cheapest provider that takes the task."""
        return self._report_if_unstored(await self._selector.prepare(wanted))

    async def purchase(self, key: Key) -> Order:
        """Pay the order's quote, or send the same payment again."""
        return await self._attempt(partial(self.steps.purchase, key))

    async def submit(self, key: Key) -> Order:
        """Ask the provider to start a task that is free or paid for."""
        return await self._attempt(partial(self.steps.submit, key))

    async def _attempt(self, step: Callable[[], Awaitable[Order]]) -> Order:
        return self._driver.count_attempt(await detached(self._nursery, step))

    async def status(self, key: Key) -> Order:
        """Ask the provider for the state of the order's task."""
        return await detached(self._nursery, partial(self.steps.status, key))

    async def cancel(self, key: Key) -> tuple[Order, bool]:
        """Stop a task or withdraw an unpaid order, and say whether this call is what stopped it."""
        order, stopped = await detached(self._nursery, partial(self.steps.cancel, key))
        with trio.move_on_after(CANCEL_WAIT_SECS):
            while stopped and order.phase is OrderPhase.SUBMITTED:
                await trio.sleep(_CANCEL_POLL_SECS)
                order = self.orders.require(key)
        return order, stopped

    # While a task runs.

    @property
    def running(self) -> list[Order]:
        """The orders whose tasks are running, as far as this node knows."""
        return [order for order in self._driver.orders if order.phase is OrderPhase.SUBMITTED]

    def follow(self, key: Key, *, output: bool = True, offset: int = 0) -> OrderFollower:
        """Follow an order. The first `offset` bytes of the task's output are left out."""
        return OrderFollower(
            key,
            self.orders,
            self._driver,
            self.providers,
            self.fetch_result,
            output=output,
            offset=offset,
        )

    async def reply(self, key: Key, text: str, number: int | None = None) -> Order:
        """Answer the open question of the order's task, which must have this `number` if given."""
        return await detached(self._nursery, partial(self.steps.reply, key, text, number))

    # The operator's decisions.

    async def approve(self, key: Key, note: str = "", price: str | None = None) -> Order:
        """Allow the purchase of an order at its quoted price, which must be `price` if given."""
        approval = events.Approve(note, price)
        return await detached(self._nursery, partial(self.steps.resolve, key, approval))

    async def deny(self, key: Key, note: str = "") -> Order:
        """Refuse the purchase of an order permanently, and release its slot at the provider."""
        return await detached(self._nursery, partial(self.steps.resolve, key, events.Deny(note)))

    async def resolve(self, key: Key, resolution: Resolution, note: str = "") -> Order:
        """Record what the operator has established about an unresolved order."""
        return await self.steps.resolve(key, events.Resolve(resolution, note))

    async def resolve_many(
        self, keys: Sequence[Key], resolution: Resolution, note: str = ""
    ) -> int:
        """Resolve each of these orders that allows it, and return how many did.

        The orders are resolved at the same time, so that their writes share a few disk syncs.
        """
        resolved: list[Order] = []
        faults: list[JournalUnavailable] = []

        async def resolve_one(key: Key) -> None:
            try:
                resolved.append(await self.resolve(key, resolution, note))
            except Refused:
                return
            except JournalUnavailable as error:
                faults.append(error)

        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(resolve_one, key)
        if faults:
            raise faults[0]
        return len(resolved)

    # Inputs and results.

    @property
    def transfers(self) -> list[BlobTransfer]:
        """The uploads and downloads that are in progress."""
        return self.blob_client.transfers

    async def with_inputs(
        self,
        provider: int | None,
        brief: Brief,
        attachments: Sequence[tuple[str, str]],
        prompt_ref: str | None,
    ) -> Brief:
        """Return the brief with its attachments, and keep their files until the order finishes.

        Each attachment is an artifact's reference and a file name. If `prompt_ref` is given, the
        content of that artifact is the prompt. `provider` is None for `buy any`.
        """
        prompt = brief.prompt
        if prompt_ref is not None:
            found = self._artifacts.find(LOCAL, prompt_ref.removeprefix("blob:"))
            if found is None or not found.is_text or brief.prompt:
                what = f"a sealed artifact of at most {MAX_PROMPT_BYTES} bytes of UTF-8"
                raise Refused("bad_prompt", f"`prompt_ref` must name {what}, with `prompt` empty")
            data = await self._artifacts.content(found).read(0, found.size)
            prompt = data.decode(errors="replace")
        refs = tuple(ref for ref, _ in attachments)
        brief = Brief(brief.task_id, prompt, refs, service=brief.service)
        is_long = bool(prompt) and fit_brief(brief, None) is not brief
        if not attachments and not is_long:
            return brief
        known = None if provider is None else self.orders.find((provider, brief.task_id))
        if known is not None and await self.steps.discard_if_replaced(known, brief):
            known = None
        if known is None or (same_inputs(known.brief, brief) and not known.accepted):
            if known is not None and any(item.is_prompt for item in inputs_of(known.brief)):
                # The stored prompt may have expired since the last attempt.
                await self._artifacts.keep(prompt.encode())
            if attachments:
                await self.uploader.attach(brief, [name for _, name in attachments])
        return brief

    async def fetch_result(self, order: Order, *, recheck: bool = False) -> Content:
        """Return the result of a completed order, and download it first if necessary.

        With `recheck`, a copy that was downloaded earlier is hashed again and replaced if damaged.
        """
        return await results.fetch(self.orders, self._downloader, order, recheck=recheck)

    async def _require_known(self, provider: int, task_id: str | None = None) -> None:
        """Refuse a provider that we have never heard of, unless the order already exists."""
        if self._mesh.knows(provider):
            return
        if task_id is not None and self.orders.find((provider, task_id)) is not None:
            return
        if not await self.finder.knows(provider):
            why = f"node {provider} is not in [[peers]], connected or announced"
            raise Refused("unknown_peer", why)

    def _report_if_unstored(self, order: Order) -> Order:
        if order.phase is OrderPhase.REFUSED and self.orders.find(order.key) is None:
            self._on_unstored_refusal(order)
        return order

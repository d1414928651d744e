"""The market that a node hosts. `Market` builds its parts and starts them."""

from collections import Counter
from collections.abc import Callable

import trio

from tallynode.config.errors import ConfigError
from tallynode.config.model import Config, MarketSettings
from tallynode.journal.market.tasks import MarketTask
from tallynode.journal.writer import Journal
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.chain.clients import ChainClients
from tallynode.node.market import agents
from tallynode.node.market.agents import Agents
from tallynode.node.market.funding import Funding
from tallynode.node.market.hires import HireInputs
from tallynode.node.market.payout_sender import send_payouts
from tallynode.node.market.rpc.server import MarketServer
from tallynode.node.market.selling import MarketSelling
from tallynode.node.market.store import MarketStore
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.provider.provider import Provider
from tallynode.wire.payments.funding import OFFER_SERVICE


class Market:
    """Everything that a node needs to host a market. Only a node with `[market]` has one.

    The market and the provider use each other. The provider is built second, and receives `selling`
    as its extension. The market receives the provider in `start`.
    """

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        journal: Journal,
        mesh: Mesh,
        access: Access,
        chain: ChainClients,
        artifact_store: ArtifactStore,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        counters: Counter[str],
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._journal = journal
        self._access = access
        self._organisation = mesh.organisation
        self._agents: Agents | None = None  # The agents need the provider, so `start` builds them.
        identity = config().identity

        self.store = store = MarketStore(
            journal,
            self._settings,
            now_ns,
            random,
            chain.address,
            artifact_store,
            self._tasks_changed,
        )
        self.perform = store.perform
        funding = Funding(identity, store, chain, lambda: config().assets)
        self.selling = MarketSelling(store, funding)

        server = MarketServer(store, identity.node_id, access, now_ns, counters)
        for name, handler in server.handlers().items():
            mesh.serve(name, handler)
        mesh.serve(OFFER_SERVICE, access.checking_session(funding.offer))

    def _settings(self) -> MarketSettings:
        settings = self._config().market
        assert settings is not None, "a reload cannot remove [market]"
        return settings

    def _tasks_changed(self, changed: list[MarketTask]) -> None:
        if self._agents is not None:
            self._agents.tasks_changed(changed)

    async def recover(self) -> None:
        """Check the config against the journal. Call this once, before the mesh takes requests."""
        config = self._config()
        if not await self._journal.write(self.store.record_unit):
            cause = "differs from the one that this market's ledger is in; put that back"
            raise ConfigError(config.path, "market.asset", cause)
        self.check_config(config)
        await agents.update_profiles(self.store, config)

    def start(self, provider: Provider, inputs: HireInputs) -> None:
        """Start the background tasks. Call this once, when the provider has recovered."""
        self._nursery.start_soon(self.store.enforce_deadlines)
        self._agents = Agents(
            self.store,
            self.selling,
            provider,
            self._access,
            self._organisation,
            inputs,
            self._config,
        )
        self._nursery.start_soon(self._agents.run)
        if self._config().settlement == "x402":
            self._nursery.start_soon(send_payouts, self.store, provider.x402)

    def check_config(self, config: Config) -> None:
        """Raise ConfigError if the market cannot run with `config`."""
        self.store.read(lambda context: agents.check_profiles(context, config))

    def resume(self) -> None:
        """Have the agents check their inboxes. Call this after a reload or a failed commit."""
        self.selling.wake_agents()

"""Tries the calls that a sale will make to the facilitator and to each RPC node.

None of these calls can move money, and none needs the daemon.
"""

import time
from collections import Counter

import trio

from tallynode.config.facilitator import smallest_transfer
from tallynode.config.model import Config, FacilitatorSettings
from tallynode.config.tokens import Asset
from tallynode.node.chain.authorization import last_confirmed
from tallynode.node.chain.http import Http
from tallynode.node.chain.reader import ChainUnavailable
from tallynode.node.chain.rpc import CANCELED, RECENT_BLOCKS, RpcChain
from tallynode.node.chain.rpc_node import CallRefused
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning
from tallynode.node.provider.manual_refunds import manual_refunds
from tallynode.node.settlement.settler import Undecided
from tallynode.node.settlement.x402.facilitator import AccountFault, Facilitator
from tallynode.node.settlement.x402.readiness import mismatches, probe_account

MAX_LAG_SECS = 120  # A node whose newest block is older than this cannot confirm a payment in time.
OLD_BLOCKS = 2000  # On Base, this many blocks take about an hour.
_ZERO = "0x" + "00" * 32


def check_payments(config: Config) -> list[Finding]:
    fix = "Give the node a wallet that is pay_to, or that has a max_refunds_per_day."
    manual = [warning("refunds", str(each), fix) for each in manual_refunds(config)]
    return trio.run(_check_all, config) + manual


async def _check_all(config: Config) -> list[Finding]:
    findings = []
    async with Http() as http:
        if config.facilitator is not None:
            findings += await _check_facilitator(config, config.facilitator, http)
        for asset in config.assets.known:
            for number, url in enumerate(asset.rpc_urls, 1):
                which = f"rpc_url {number}" if asset.other_rpc_urls else "rpc_url"
                name = f"{which} of {asset.symbol} on {asset.network}"
                findings.append(await _check_rpc(name, asset, RpcChain(http, asset.network, url)))
    return findings


async def _check_facilitator(
    config: Config, settings: FacilitatorSettings, http: Http
) -> list[Finding]:
    facilitator = Facilitator(settings, http.request, Counter(), time.time_ns)
    try:
        supported = await facilitator.supported()
    except Undecided as error:
        return [problem("facilitator", str(error), "Check facilitator_url and the API key.")]
    fix = "Change the config, or use another facilitator."
    found = [
        problem("facilitator", f"{key}: {reason}", fix)
        for key, reason in mismatches(config, supported)
    ]
    try:
        await probe_account(facilitator, config, "verify")
    except AccountFault as error:
        found.append(problem("facilitator", str(error), "Check the API key and the account."))
    except Undecided as error:
        found.append(warning("facilitator", str(error), "Run this again in a minute."))
    for service in config.services:
        for price in service.prices:
            asset = config.assets.find(price.network, price.asset)
            if asset and price.amount < (least := smallest_transfer(settings, asset)):
                detail = f"may refuse the price of {service.id!r} as too low"
                found.append(warning("facilitator", detail, f"Ask {asset.show(least)} or more."))
    return found or [ok("facilitator", "accepts this node's requests, and settles every price")]


async def _check_rpc(name: str, asset: Asset, chain: RpcChain) -> Finding:
    """The URL may hold a key, so `name` stands for the URL in the finding."""
    query: dict[str, object] = {"address": asset.asset, "topics": [CANCELED, _ZERO]}
    try:
        head = await chain.block()
        await last_confirmed(chain, asset.confirmations, head)
        await chain.is_used(asset.asset, asset.asset, _ZERO, head.number)
        await chain.transfer(asset.asset, _ZERO, _ZERO)
        await chain.logs(query, max(head.number - RECENT_BLOCKS, 0), head.number)
    except ChainUnavailable as error:
        fix = "Correct rpc_url. No payment is taken while the chain cannot be read."
        return problem("rpc", f"{name}: {error}", fix)
    if (lag := int(time.time()) - head.time) > MAX_LAG_SECS:
        detail = f"{name}: the newest block is {lag} s old"
        return warning("rpc", detail, "Check this host's clock, or use another RPC node.")
    try:
        await chain.logs(query, max(head.number - OLD_BLOCKS, 0), head.number)
    except CallRefused:
        fix = "Add a second rpc_url, which can find a transfer after the daemon has been down."
        return warning("rpc", f"{name} does not serve the logs of older blocks", fix)
    except ChainUnavailable as error:
        return warning("rpc", f"{name}: {error}", "Run this again in a minute.")
    span = chain.nodes[0].log_span
    return ok("rpc", f"{name} answers every call, and serves logs {span} blocks at a time")

"""The agent card, which tells A2A clients what the gateway offers.

Anybody may read the card without a token. It is therefore built from offers that are fetched in the
background, and a request for the card causes no call to the daemon or the mesh.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import trio

from tallynode import __version__
from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.node.gateway import legacy, market_documents
from tallynode.node.gateway.protocol import VERSION, Json
from tallynode.node.gateway.skills import Skill
from tallynode.node.support.aio import backoff
from tallynode.wire.admin.offers import OfferView, ProviderView
from tallynode.wire.json_codec import encode

FRESH_SECS = 60
# A skill has no field for a schema, so the card lists the schemas in an extension.
SCHEMA_EXTENSION = "urn:tallynode:input-schemas:1"


class AgentCards:
    """Builds the card for all skills or for one skill, and keeps the skills' prices current."""

    def __init__(self, admin: AsyncClient, name: str, skills: Sequence[Skill]) -> None:
        self._admin = admin
        self._name = name
        self._skills = skills
        self._offers: dict[str, OfferView | ProviderView] = {}
        self._schemas: dict[str, Json | None] = {}

    async def _fetch_offer(self, skill: Skill) -> None:
        with suppress(Failure):  # After a failure, the card keeps the previous offer.
            if offer := await purchases.offer_of(self._admin, skill.peer, skill.service):
                self._offers[skill.id] = offer
                self._schemas[skill.id] = await purchases.input_schema_of(self._admin, offer)

    async def refresh(self) -> None:
        async with trio.open_nursery() as nursery:
            for skill in self._skills:
                nursery.start_soon(self._fetch_offer, skill)

    async def keep_fresh(self) -> NoReturn:
        pauses = backoff(1, FRESH_SECS)
        while True:
            is_loading = any(getattr(offer, "loading", False) for offer in self._offers.values())
            is_incomplete = is_loading or len(self._schemas) < len(self._skills)
            await trio.sleep(next(pauses) if is_incomplete else FRESH_SECS)
            await self.refresh()

    def _describe_skill(self, skill: Skill) -> Json:
        offer = self._offers.get(skill.id)
        description = offer.description if isinstance(offer, OfferView) else None
        description = description or f"The service {skill.service}."
        if offer and offer.amount:
            description += f" Each message costs {offer.price}."
        modes = {"outputModes": ["*/*"]} if skill.structured else {}
        if (schema := self._schemas.get(skill.id)) is not None:
            description += (
                f" Send one data part that fits this JSON Schema: {encode(schema).decode()}"
            )
            modes["inputModes"] = ["application/json", "*/*"]
        tags = [skill.service, *(["paid" if offer.amount else "free"] if offer else [])]
        return {"id": skill.id, "name": skill.id, "description": description, "tags": tags, **modes}

    def _extensions(self, skills: Sequence[Skill]) -> Json:
        schemas = {skill.id: found for skill in skills if (found := self._schemas.get(skill.id))}
        about = "The JSON Schema of the input of each typed skill, by the skill's id."
        extension = {"uri": SCHEMA_EXTENSION, "description": about, "params": schemas}
        return {"extensions": [extension]} if schemas else {}

    def card(self, url: str, skills: Sequence[Skill], with_market: bool) -> Json:
        listed = [*map(self._describe_skill, skills), *[market_documents.SKILL] * with_market]
        several = "Buys work on the Net mesh. A message names its skill as `metadata.skill`."
        return {
            "name": self._name,
            "description": listed[0]["description"] if len(listed) == 1 else several,
            "version": __version__,
            "supportedInterfaces": [
                {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": served}
                for served in (VERSION, legacy.VERSION)
            ],
            "capabilities": {
                "streaming": True,
                "pushNotifications": False,
                **self._extensions(skills),
            },
            "securitySchemes": {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
            "securityRequirements": [{"schemes": {"token": {"list": []}}}],
            "defaultInputModes": ["text/plain", "application/json", "*/*"],
            "defaultOutputModes": ["text/plain", "application/octet-stream"],
            "skills": listed,
        }

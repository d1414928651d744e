"""Organisations for tests: one that Net's command line runs, and one that exists only in memory."""

import itertools
import json
import struct
import subprocess
from pathlib import Path

from tallynode.config.model import OrganisationSettings
from tallynode.wire.identity import Identity
from tallynode.wire.organisation import credentials
from tallynode.wire.organisation.authority import AudienceKey, Authority
from tests.support.external import program
from tests.support.memory import EPOCH_NS

NOW = EPOCH_NS // 10**9
DAY = 86400


class NetOrganisation:
    """Issues credentials with those commands of `net-mesh` that use only files."""

    def __init__(self, directory):
        self._program, self._directory = program("net-mesh"), directory
        self._numbers = itertools.count()
        directory.mkdir()
        self._key = directory / "root.key"
        self.id = self._run("org", "keygen", "--out", self._key)["org_id_hex"]
        self.audience = self._issue("audience-keygen")

    def _run(self, *arguments):
        environment = {"HOME": str(self._directory)}
        command = [self._program, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def _issue(self, verb, *arguments):
        path = self._directory / f"{verb}-{next(self._numbers)}"
        self._run("org", verb, "--org-key", self._key, "--out", path, *arguments)
        return str(path)

    def grant(self, node, scope=("--any-capability",)):
        return self._issue("grant-dispatcher", "--dispatcher", node.entity_id, *scope)

    def floor(self, node, generation=1):
        return self._issue("issue-floors", "--floor", f"{node.entity_id}={generation}")

    def revoke_grant(self, grant):
        return self._issue("revoke-grant", "--dispatcher-grant", grant)

    def adopt(self, node, generation=0, floors=None):
        """Write the node's authority directory, and return the path of the node's certificate."""
        entity, authority = node.entity_id, node.directory / "authority"
        cert = self._issue("issue-cert", "--member", entity, "--generation", generation)
        files = ["--cert", cert, "--audience", self.audience]
        files += ["--floors", floors] if floors else []
        self._run("node", "adopt", "--entity", entity, "--authority-dir", authority, *files)
        return cert

    def add_daemon(self, daemon, **keys):
        self.adopt(daemon)
        grant = self.grant(daemon)
        daemon.organisation = {"authority": "authority", "dispatcher_grant": grant, **keys}
        return daemon

    def add_net(self, net, floors=None):
        cert = json.loads(Path(self.adopt(net, floors=floors)).read_text())["cert"]
        grant = json.loads(Path(self.grant(net)).read_text())["grant"]
        net("adopt", authority=str(net.directory / "authority"))
        net("sign_calls", membership=cert, grant=grant)
        return net


class MemoryOrganisation:
    """Signs credentials that are valid from the start of the mock clock."""

    def __init__(self, seed=b"o"):
        self._key = Identity.from_seed(seed * 32)
        self.id, self.audience = self._key.entity_id, AudienceKey(b"h" * 32, seed * 32)

    def sign(self, domain, fields):
        return self.id + fields + self._key.sign(domain + self.id + fields)

    def membership(self, identity, generation=0, start=NOW, secs=365 * DAY):
        fields = identity.entity_id + struct.pack("<QQI8x", start, start + secs, generation)
        return credentials.read_membership(self.sign(credentials.MEMBERSHIP_DOMAIN, fields))

    def grant(self, identity, service=None, start=NOW, secs=7 * DAY):
        scope = b"\1" + credentials.capability_of(service) if service else b"\2" + bytes(32)
        fields = identity.entity_id + scope + struct.pack("<QQ8x", start, start + secs)
        return credentials.read_dispatcher_grant(self.sign(credentials.DISPATCHER_DOMAIN, fields))

    def authority(self, identity, **changes):
        usual = {"membership": self.membership(identity), "grant": self.grant(identity)}
        return Authority(**{"audience": self.audience} | usual | changes)

    def settings(self, identity, sell_to="members", buy_from="anyone", **changes):
        return OrganisationSettings(
            directory=Path("authority"),
            authority=self.authority(identity, **changes),
            sells_only_to_members=sell_to == "members",
            buys_only_from_members=buy_from == "members",
        )

"""A small internet of network namespaces, with NATs and firewalls made of nftables rules.

Every command here runs inside a namespace that this module has made. No interface joins those
namespaces to the machine's own network, so no packet can leave them.
"""

import itertools
import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.external import program

PORT = 7450
INTERFACE = "testnet0"  # The Net driver leaves loopback only on a host that has this interface.

# A gateway must drop unsolicited packets. If its own input chain accepted an early keep-alive, the
# connection tracker would give the outgoing keep-alive another port, and the punch would fail.
_FIREWALL = f"""
table inet firewall {{
    chain input {{
        type filter hook input priority 0
        iifname {INTERFACE} meta l4proto udp ct state new drop
    }}
}}"""
_NAT = """
table ip nat {{
    chain postrouting {{
        type nat hook postrouting priority 100
        oifname {interface} {rule}
    }}
}}"""
_NAT_RULES = {"cone": "masquerade", "symmetric": "masquerade fully-random"}


class Namespace:
    """One host. `wrapper` is the command that runs a program on this host."""

    def __init__(self):
        # The namespace lasts as long as this process, which ends when its standard input closes.
        command = [program("unshare"), "--net", "/bin/sh", "-c", "echo ready; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid, self.ip = self._holder.pid, None
        if not self._holder.stdout.readline():
            self.close()
            pytest.skip("needs the right to make network namespaces; run the tests as root")
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        self.wrapper = (program("nsenter"), f"--target={self.pid}", "--net")
        self.configure("link set lo up")

    def configure(self, *commands):
        """Run commands of the `ip` program."""
        self._run([program("ip"), "-batch", "-"], "\n".join(commands))

    def add_firewall(self):
        """Let in only the UDP packets that answer this host's own packets."""
        self._run([program("nft"), "-f", "-"], _FIREWALL)

    def become_nat(self, kind):
        self.add_firewall()
        rules = _NAT.format(interface=INTERFACE, rule=_NAT_RULES[kind])
        self._run([program("nft"), "-f", "-"], rules)
        self._run(["/bin/sh"], "echo 1 > /proc/sys/net/ipv4/ip_forward")

    def with_hosts_file(self, path):
        """Return a wrapper under which a program resolves names from this file."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return (*self.wrapper, program("unshare"), "--mount", "/bin/sh", "-c", script, str(path))

    def close(self):
        self._holder.communicate(timeout=30)

    def _run(self, command, text):
        subprocess.run([*self.wrapper, *command], input=text + "\n", text=True, check=True)


class Internet(ExitStack):
    """Hosts on one bridge. Host number N has the addresses 198.18.0.N and fd00::N."""

    def __init__(self):
        super().__init__()
        self._numbers = itertools.count(1)
        self._switch = self._namespace()
        self._switch.configure("link add name bridge0 up type bridge")

    def public_host(self):
        host, number = self._namespace(), next(self._numbers)
        self._switch.configure(
            f"link add name port{number} type veth peer name {INTERFACE} netns {host.pid}",
            f"link set port{number} master bridge0 up",
        )
        host.configure(f"link set {INTERFACE} up")
        host.ip, host.ipv6 = self.add_addresses(host, number)
        return host

    def add_addresses(self, host, number=None):
        """Give a public host one more address of each family, and return the two addresses."""
        number = number or next(self._numbers)
        ip, ipv6 = f"198.18.0.{number}", f"fd00::{number}"
        host.configure(
            f"address add {ip}/24 dev {INTERFACE}", f"address add {ipv6}/64 dev {INTERFACE} nodad"
        )
        return ip, ipv6

    def host_behind_nat(self, kind):
        """Return a host behind a `cone` or `symmetric` NAT. Its `gateway` is a public host."""
        gateway, host = self.public_host(), self._namespace()
        gateway.become_nat(kind)
        gateway.configure(
            f"link add name lan type veth peer name {INTERFACE} netns {host.pid}",
            "address add 198.19.0.1/24 dev lan",
            "link set lan up",
        )
        host.ip, host.gateway = "198.19.0.2", gateway
        host.configure(
            f"address add {host.ip}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            "route add default via 198.19.0.1",
        )
        return host

    def _namespace(self):
        namespace = Namespace()
        self.callback(namespace.close)
        return namespace


def daemon_on(rig, host, name, peers=(), services=(), listen="0.0.0.0", wrapper=None):
    """Start a daemon that listens on a wildcard address. `peers` are `[[peers]]` entries."""
    daemon = rig.daemon(services, name)
    daemon.node["listen"], daemon.address = f"{listen}:{PORT}", f"{host.ip}:{PORT}"
    daemon.peers = list(peers)
    return daemon.start(wrapper or host.wrapper)


def net_on(rig, host, version, name):
    """Make a Net node, which is not yet started."""
    return rig.net(version, name, ["--bind", f"{host.ip}:{PORT}"], wrapper=host.wrapper)

"""The commands `run` and `reload`, which start the daemon and give it a changed config."""

from tallynode.client.failure import Failure
from tallynode.node.cli.support.format import count
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.node.support.init_process import fork_if_process_one
from tallynode.wire.admin.maintenance import RELOAD


@command("run")
def run(invocation: Invocation) -> None:
    """Run the daemon in the foreground."""
    fork_if_process_one()  # This comes before the large imports, so that process 1 stays small.
    import logging

    from tallynode.node import process
    from tallynode.node.admin.http.listener import AdminSocketError

    try:
        with local_failures():
            process.run(invocation.config_path)
    except AdminSocketError as error:
        raise Failure("admin_socket", str(error)) from None
    except Failure:
        raise
    except Exception:  # A traceback goes only to the daemon's log.
        logging.getLogger(__name__).exception("the daemon stopped on a fault")
        raise
    invocation.answer({})


@command("reload")
def reload(invocation: Invocation) -> None:
    """Apply a changed config to the running daemon.

    If the config has a mistake, the daemon keeps the old config, and this command says why.
    """
    reply = invocation.daemon.call(RELOAD)
    sizes = f"{count(reply.services, 'service')}, {count(reply.peers, 'peer')}"
    invocation.answer(reply, lambda _: [f"Reloaded: {sizes}."])

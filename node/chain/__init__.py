"""EVM chains: signing payments with the wallet, and reading what became of them."""

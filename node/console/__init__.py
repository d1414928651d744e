"""The web console. Only `signin` and `login` may be imported by a node that has none."""

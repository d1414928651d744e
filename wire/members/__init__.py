"""Who belongs to a mesh, as formats and pure rules. docs/internals/membership.md explains them.

`roster` is the owner's signed list of members and keys. `keyring` decides which sessions a roster
allows. `joining` is the exchange that redeems a single-use invitation. `state` holds what one node
remembers, and the rules by which that changes.
"""

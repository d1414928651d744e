"""The routing table: for each node, the neighbour on the shortest known path to that node.

The table also keeps a few *alternatives*, which are other neighbours' offers of a route to the same
node. They carry packets while the best route's neighbour is silent. They are never offered to
others, so an alternative that is out of date cannot keep a dead route alive in the mesh.
"""

from attrs import frozen

MAX_ROUTES = 16384
MAX_UNANNOUNCED = 4096  # A pingwave can name any node, so unannounced nodes get only this many.
MAX_ALTERNATIVES = 2


@frozen
class Route:
    """A path to one node, which starts at the neighbour `via`."""

    via: int
    distance: int  # The number of links on the path, which is 1 for a neighbour.
    expires_at: float


class Routes:
    """A bounded table that holds the best route to each node, and its alternatives."""

    def __init__(self) -> None:
        self._routes: dict[int, Route] = {}
        self._alternatives: dict[int, list[Route]] = {}  # The shortest comes first.

    def get(self, node_id: int, now: float) -> Route | None:
        route = self._routes.get(node_id)
        return route if route is not None and now < route.expires_at else None

    def candidates(self, node_id: int, now: float) -> list[Route]:
        """Return the best route to a node, if there is one, and then the alternatives."""
        best = self.get(node_id, now)
        others = [each for each in self._alternatives.get(node_id, ()) if now < each.expires_at]
        return [best, *others] if best else others

    def learn(self, node_id: int, route: Route, now: float, *, announced: bool) -> bool:
        """Store the route if it is better or newer. Return whether the path has changed."""
        known = self.get(node_id, now)
        if known is None:
            room = MAX_ROUTES if announced else MAX_UNANNOUNCED
            if len(self._routes) >= room and route.distance > 1:
                return False
        elif route.via != known.via and route.distance >= known.distance:
            self._add_alternative(node_id, route, now)
            return False
        elif known.distance == 1:
            return False  # The route to a neighbour lasts as long as the link.
        elif (route.via, route.distance) == (known.via, known.distance):
            if route.expires_at > known.expires_at:
                self._routes[node_id] = route
            return False
        self._routes[node_id] = route
        self._remove_alternative(node_id, route.via)
        if known is not None and known.via != route.via:
            self._add_alternative(node_id, known, now)
        return True

    def withdraw(self, node_id: int, via: int) -> bool:
        """Remove the route to a node if the route starts at `via`, and return whether it did."""
        self._remove_alternative(node_id, via)
        route = self._routes.get(node_id)
        if route is None or route.via != via:
            return False
        del self._routes[node_id]
        return True

    def remove_via(self, via: int) -> list[int]:
        """Remove all routes through a lost neighbour, and return the nodes that they led to."""
        for node_id in list(self._alternatives):
            self._remove_alternative(node_id, via)
        lost = [node_id for node_id, route in self._routes.items() if route.via == via]
        for node_id in lost:
            del self._routes[node_id]
        return lost

    def remove_expired(self, now: float) -> None:
        self._routes = {
            node_id: route for node_id, route in self._routes.items() if now < route.expires_at
        }
        self._alternatives = {
            node_id: routes
            for node_id, routes in self._alternatives.items()
            if any(now < route.expires_at for route in routes)
        }

    def _add_alternative(self, node_id: int, route: Route, now: float) -> None:
        known = self._alternatives.get(node_id, [])
        if known or len(self._alternatives) < MAX_ROUTES:
            others = [each for each in known if each.via != route.via and now < each.expires_at]
            by_distance = sorted([*others, route], key=lambda each: each.distance)
            self._alternatives[node_id] = by_distance[:MAX_ALTERNATIVES]

    def _remove_alternative(self, node_id: int, via: int) -> None:
        if others := [each for each in self._alternatives.pop(node_id, ()) if each.via != via]:
            self._alternatives[node_id] = others

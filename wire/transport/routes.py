"""The routing table: for each node, the neighbour on the shortest known path to that node."""

from attrs import frozen

MAX_ROUTES = 16384
MAX_UNANNOUNCED = 4096  # A pingwave can name any node, so unannounced nodes get only this many.


@frozen
class Route:
    """A path to one node, which starts at the neighbour `via`."""

    via: int
    distance: int  # The number of links on the path, which is 1 for a neighbour.
    expires_at: float


class Routes:
    """A bounded table that holds one route for each node."""

    def __init__(self) -> None:
        self._routes: dict[int, Route] = {}

    def get(self, node_id: int, now: float) -> Route | None:
        route = self._routes.get(node_id)
        return route if route is not None and now < route.expires_at else None

    def learn(self, node_id: int, route: Route, now: float, *, announced: bool) -> bool:
        """Store the route if it is better or newer. Return whether the path has changed."""
        known = self.get(node_id, now)
        if known is None:
            room = MAX_ROUTES if announced else MAX_UNANNOUNCED
            if len(self._routes) >= room and route.distance > 1:
                return False
        elif route.via != known.via and route.distance >= known.distance:
            return False
        elif known.distance == 1:
            return False  # The route to a neighbour lasts as long as the link.
        elif (route.via, route.distance) == (known.via, known.distance):
            if route.expires_at > known.expires_at:
                self._routes[node_id] = route
            return False
        self._routes[node_id] = route
        return True

    def withdraw(self, node_id: int, via: int) -> bool:
        """Remove the route to a node if the route starts at `via`, and return whether it did."""
        route = self._routes.get(node_id)
        if route is None or route.via != via:
            return False
        del self._routes[node_id]
        return True

    def remove_via(self, via: int) -> list[int]:
        """Remove all routes through a lost neighbour, and return the nodes that they led to."""
        lost = [node_id for node_id, route in self._routes.items() if route.via == via]
        for node_id in lost:
            del self._routes[node_id]
        return lost

    def remove_expired(self, now: float) -> None:
        self._routes = {
            node_id: route for node_id, route in self._routes.items() if now < route.expires_at
        }

"""From a request to its page: signing in and out, the CSRF check, and refusals."""

from collections.abc import Awaitable, Callable
from functools import partial
from hmac import compare_digest
from importlib.resources import files
from urllib.parse import quote

from attrs import evolve
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from tallynode.journal.errors import JournalUnavailable, JournalUnusable
from tallynode.node.console import live, node_pages, pages
from tallynode.node.console.context import Facts, Look, Page
from tallynode.node.console.forms import Form, read_form
from tallynode.node.console.middleware import CUT_SHORT, MAX_BODY_BYTES
from tallynode.node.console.render import render
from tallynode.node.console.signin import SIGN_IN_SECS, SignIns
from tallynode.node.daemon import Node
from tallynode.node.market import operations as op
from tallynode.node.market.requests import MAX_ARTIFACT_BYTES
from tallynode.node.support.errors import Refused

COOKIE = "tallynode"

_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUS = {"bad_request": 400, "forbidden": 403, "too_long": 413, "journal_unavailable": 503}
_FAILURES = (Refused, JournalUnavailable, JournalUnusable)

Handler = Callable[[Request, Look, Form], Awaitable[ASGIApp]]


def _explain(error: Exception) -> tuple[int, Refused]:
    if not isinstance(error, Refused):
        error = Refused("journal_unavailable", str(error))
    elif error.code == "key_reused":
        error = Refused(error.code, "this form has been sent once already, and that took effect")
    return 404 if error.code.startswith("no_such_") else _STATUS.get(error.code, 409), error


async def _facts(page: Page, look: Look) -> Facts:
    if page.for_operator and not look.is_operator:
        raise Refused("forbidden", "only the market's operator can see this page")
    return await pages.frame(look) | await page.read(look)


async def _download(request: Request, look: Look, form: Form) -> Response:
    artifact = await look.ask(op.FETCH, task=look.subject, entry=request.path_params["entry"])
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(artifact.name, safe='')}",
        "content-security-policy": "sandbox",
    }
    return Response(artifact.data, headers=headers, media_type="application/octet-stream")


def _signed_out(status: int, why: str | None = None, form: Form | None = None) -> Response:
    return render("outside.html", status, why=why, typed=form or Form())


class Site:
    def __init__(self, node: Node, sign_ins: SignIns) -> None:
        self._node = node
        self._sign_ins = sign_ins
        self._streams = live.Streams(node.market, sign_ins)
        routes = [
            Route("/", Response(_signed_out(200).body, media_type="text/html"), methods=["GET"]),
            Route("/login/{token}", self._login),
            self._inside("/signout", self._sign_out, "POST"),
            self._inside("/tasks/{subject}/artifacts/{entry}", _download, "GET"),
        ]
        for name, kind in _ASSETS.items():
            data = (files(__package__) / "static" / name).read_bytes()
            routes.append(Route(f"/{name}", Response(data, media_type=kind), methods=["GET"]))
        for page in (*pages.PAGES, *node_pages.PAGES):
            methods = ("GET", "POST") if page.act else ("GET",)
            routes.append(self._inside(page.path, partial(self._page, page), *methods))
        self.router = Router(routes, redirect_slashes=False)

    async def _login(self, request: Request) -> Response:
        if request.method != "GET" or "sec-purpose" in request.headers:
            return _signed_out(403)  # A preview or a prefetch must not use the link up.
        if (redeemed := self._sign_ins.redeem(request.path_params["token"])) is None:
            return _signed_out(403, "this link has been used, or has expired")
        cookie, sign_in = redeemed
        response = RedirectResponse(f"{sign_in.base}/inbox", 303)
        # Not strict: the browser would then withhold it when the link was clicked on a web page.
        response.set_cookie(
            COOKIE, cookie, SIGN_IN_SECS, path=sign_in.base, httponly=True, samesite="lax"
        )
        return response

    async def _sign_out(self, request: Request, look: Look, form: Form) -> Response:
        self._sign_ins.end(look.sign_in)
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE, look.sign_in.base, httponly=True)
        return response

    def _inside(self, path: str, handler: Handler, *methods: str) -> Route:
        """A route for those who are signed in."""

        async def endpoint(request: Request) -> ASGIApp:
            is_post, form = request.method == "POST", Form()
            try:
                form = await read_form(request) if is_post else form
            except Refused as error:
                return _signed_out(400, str(error))
            sign_in = self._sign_ins.find(request.cookies.get(COOKIE, ""))
            if sign_in is None or sign_in.base != f"/c/{request.path_params['place']}":
                return _signed_out(403, "you are not signed in", form)
            query = request.query_params
            subject = request.path_params.get("subject", "")
            look = Look(self._node, sign_in, query.get("as", "").lower() or None, subject, query)
            if is_post and not compare_digest(form.text("csrf").encode(), sign_in.csrf.encode()):
                return _signed_out(403, "this form does not come from a page of your sign-in")
            try:
                return await handler(request, look, form)
            except _FAILURES as error:
                status, refused = _explain(error)
                home = evolve(look, profile=None).url("/inbox")
                return render("outside.html", status, why=str(refused), typed=form, home=home)

        return Route("/c/{place}" + path, endpoint, methods=methods)

    async def _page(self, page: Page, request: Request, look: Look, form: Form) -> ASGIApp:
        if look.profile is None and not look.is_operator and page.path != "/profiles":
            own = (await look.ask(op.PROFILES)).items
            if request.method != "POST":
                first = evolve(look, profile=own[0].name if own else None)
                return RedirectResponse(first.url("/inbox" if own else "/profiles"), 303)
        status, refused = 200, None
        if page.act and request.method == "POST":
            try:
                if request.scope["state"][CUT_SHORT]:
                    limits = f"{MAX_BODY_BYTES} bytes, and an artifact {MAX_ARTIFACT_BYTES}"
                    raise Refused("too_long", f"this is too large: a form may have {limits}")
                return RedirectResponse(await page.act(look, form), 303)
            except _FAILURES as error:
                status, refused = _explain(error)
        try:
            facts = await _facts(page, look)
        except _FAILURES as error:
            raise refused or error from None
        if request.method == "GET" and request.headers.get("accept") == live.MEDIA_TYPE:
            return partial(self._streams.serve, look.sign_in, partial(_facts, page, look))
        return render(
            page.template,
            status,
            look=look,
            here=page.path.format(subject=look.subject),
            stamp=live.stamp(facts),
            why=refused and str(refused),
            typed=form,
            # After a storage error nobody knows whether it took effect, so a retry is a repeat.
            same_key=form.word("key") if status == 503 else None,
            **facts,
        )

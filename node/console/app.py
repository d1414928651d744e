"""Routes each request to its page, and handles signing in and out, the CSRF check and errors."""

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
from tallynode.node.console.context import Backend, Page, PageData, PageRequest
from tallynode.node.console.forms import Form, read_form
from tallynode.node.console.middleware import BODY_TRUNCATED, MAX_BODY_BYTES
from tallynode.node.console.render import render
from tallynode.node.console.signin import SIGN_IN_SECS, SignIns
from tallynode.node.market import operations as op
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES

COOKIE = "tallynode"

_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUS = {"bad_request": 400, "forbidden": 403, "too_long": 413, "journal_unavailable": 503}
_TOO_LARGE = (
    f"the form is too large: a form may have {MAX_BODY_BYTES} bytes, "
    f"and an artifact {MAX_ARTIFACT_BYTES} bytes"
)
_FAILURES = (Refused, JournalUnavailable, JournalUnusable)

Handler = Callable[[Request, PageRequest, Form], Awaitable[ASGIApp]]


def _explain(error: Exception) -> tuple[int, Refused]:
    """Return the HTTP status and the message with which to show an error."""
    if not isinstance(error, Refused):
        error = Refused("journal_unavailable", str(error))
    elif error.code == "key_reused":
        error = Refused(error.code, "this form was sent once already, and has taken effect")
    return 404 if error.code.startswith("no_such_") else _STATUS.get(error.code, 409), error


async def _page_data(page: Page, request: PageRequest) -> PageData:
    if page.for_operator and not request.is_operator:
        raise Refused("forbidden", "only the market's operator can see this page")
    return await pages.layout_data(request) | await page.read(request)


async def _download(http_request: Request, request: PageRequest, form: Form) -> Response:
    artifact = await request.perform(
        op.FETCH, task=request.item_id, entry=http_request.path_params["entry"]
    )
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(artifact.name, safe='')}",
        "content-security-policy": "sandbox",
    }
    return Response(artifact.data, headers=headers, media_type="application/octet-stream")


def _signed_out(status: int, error: str | None = None, form: Form | None = None) -> Response:
    return render("standalone.html", status, error=error, submitted=form or Form())


class ConsoleApp:
    """The console's routes. `router` is the ASGI application."""

    def __init__(self, backend: Backend, sign_ins: SignIns) -> None:
        self._backend = backend
        self._sign_ins = sign_ins
        self._updates = live.LiveUpdates(backend.market, sign_ins)
        routes = [
            Route("/", Response(_signed_out(200).body, media_type="text/html"), methods=["GET"]),
            Route("/login/{token}", self._login),
            self._signed_in_route("/signout", self._sign_out, "POST"),
            self._signed_in_route("/tasks/{item_id}/artifacts/{entry}", _download, "GET"),
        ]
        for name, kind in _ASSETS.items():
            content = (files(__package__) / "static" / name).read_bytes()
            routes.append(Route(f"/{name}", Response(content, media_type=kind), methods=["GET"]))
        for page in (*pages.PAGES, *node_pages.PAGES):
            methods = ("GET", "POST") if page.submit else ("GET",)
            routes.append(self._signed_in_route(page.path, partial(self._page, page), *methods))
        self.router = Router(routes, redirect_slashes=False)

    async def _login(self, http_request: Request) -> Response:
        if http_request.method != "GET" or "sec-purpose" in http_request.headers:
            # A link preview or a prefetch must not use up the one-time link.
            return _signed_out(403)
        if (redeemed := self._sign_ins.redeem(http_request.path_params["token"])) is None:
            return _signed_out(403, "this link has been used, or has expired")
        cookie, sign_in = redeemed
        response = RedirectResponse(f"{sign_in.base}/inbox", 303)
        # With SameSite=strict, the browser would withhold the cookie after this redirect whenever
        # the link was clicked on another site.
        response.set_cookie(
            COOKIE, cookie, SIGN_IN_SECS, path=sign_in.base, httponly=True, samesite="lax"
        )
        return response

    async def _sign_out(self, http_request: Request, request: PageRequest, form: Form) -> Response:
        self._sign_ins.end(request.sign_in)
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE, request.sign_in.base, httponly=True)
        return response

    def _signed_in_route(self, path: str, handler: Handler, *methods: str) -> Route:
        """Make a route that requires a sign-in, and for a POST also the CSRF token."""

        async def endpoint(http_request: Request) -> ASGIApp:
            is_post, form = http_request.method == "POST", Form()
            try:
                form = await read_form(http_request) if is_post else form
            except Refused as error:
                return _signed_out(400, str(error))
            sign_in = self._sign_ins.find(http_request.cookies.get(COOKIE, ""))
            if sign_in is None or sign_in.base != f"/c/{http_request.path_params['prefix']}":
                return _signed_out(403, "you are not signed in", form)
            query = http_request.query_params
            item_id = http_request.path_params.get("item_id", "")
            request = PageRequest(
                self._backend, sign_in, query.get("as", "").lower() or None, item_id, query
            )
            if is_post and not compare_digest(form.text("csrf").encode(), sign_in.csrf.encode()):
                return _signed_out(403, "this form belongs to another sign-in; reload the page")
            try:
                return await handler(http_request, request, form)
            except _FAILURES as error:
                status, refused = _explain(error)
                home = evolve(request, profile=None).url("/inbox")
                return render(
                    "standalone.html", status, error=str(refused), submitted=form, home=home
                )

        return Route("/c/{prefix}" + path, endpoint, methods=methods)

    async def _page(
        self, page: Page, http_request: Request, request: PageRequest, form: Form
    ) -> ASGIApp:
        if request.profile is None and not request.is_operator and page.path != "/profiles":
            own = (await request.perform(op.PROFILES)).items
            if http_request.method != "POST":
                first = evolve(request, profile=own[0].name if own else None)
                return RedirectResponse(first.url("/inbox" if own else "/profiles"), 303)
        status, refused = 200, None
        if page.submit and http_request.method == "POST":
            try:
                if http_request.scope["state"][BODY_TRUNCATED]:
                    raise Refused("too_long", _TOO_LARGE)
                return RedirectResponse(await page.submit(request, form), 303)
            except _FAILURES as error:
                status, refused = _explain(error)
        try:
            data = await _page_data(page, request)
        except _FAILURES as error:
            raise refused or error from None
        if http_request.method == "GET" and http_request.headers.get("accept") == live.MEDIA_TYPE:
            return partial(self._updates.serve, request.sign_in, partial(_page_data, page, request))
        return render(
            page.template,
            status,
            request=request,
            current_path=page.path.format(item_id=request.item_id),
            digest=live.digest(data),
            error=refused and str(refused),
            submitted=form,
            # After a storage error, the form may have taken effect. Keeping its idempotency key
            # makes it safe to send again.
            retry_key=form.optional("key") if status == 503 else None,
            **data,
        )

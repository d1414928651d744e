"""Routes each request to its page, and handles signing in and out, the CSRF check and errors."""

from collections.abc import Awaitable, Callable
from functools import partial
from hmac import compare_digest
from importlib.resources import files

from attrs import evolve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from tallynode.journal.errors import JournalUnavailable, JournalUnusable
from tallynode.node.console import live, pages
from tallynode.node.console.context import Backend, Download, Page, PageData, PageRequest
from tallynode.node.console.forms import MAX_FORM_BYTES, FieldError, Form, Unconfirmed, read_form
from tallynode.node.console.operator import pages as node_pages
from tallynode.node.console.render import render, size
from tallynode.node.console.signin import SIGN_IN_SECS, SignIns
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import renew_deadline

COOKIE = "tallynode"
# console.js sends a form with this header. The script cannot read where a redirect leads, so it
# gets the status 204 with a Location header instead.
SCRIPT_HEADER = "tallynode-script"
# The time in which a form must take effect once it has arrived. Its files may go to another node.
FORM_SECS = 60
UPLOAD_SECS = 3600

_ASSETS = {
    "console.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(("console.js", "drafts.js", "forms.js", "morph.js"), "text/javascript"),
}
_STATUS = {
    "bad_request": 400,
    "forbidden": 403,
    "too_long": 413,
    "journal_unavailable": 503,
    "outcome_unknown": 503,
}
_FAILURES = (Refused, JournalUnavailable, JournalUnusable)

Handler = Callable[[Request, PageRequest, Form], Awaitable[ASGIApp]]


def _explain(error: Exception, form: Form) -> tuple[int, str]:
    """Return the HTTP status and the message with which to show an error."""
    if not isinstance(error, Refused):
        return 503, str(error)
    status = 404 if error.code.startswith("no_such_") else _STATUS.get(error.code, 409)
    if isinstance(error, FieldError):
        return status, f"“{form.label(error.field)}” {error.problem}"
    if error.code == "key_reused":
        return status, "this form was sent once already, and has taken effect"
    return status, str(error)


def _require_access(page: Page | Download, request: PageRequest) -> None:
    if page.for_operator and not request.is_operator:
        raise Refused("forbidden", "only the node's operator can see this page")


async def _page_data(page: Page, request: PageRequest) -> PageData:
    data = await page.read(request)  # This comes first, because reading a task changes the counts.
    return node_pages.layout_data(request) | await pages.layout_data(request, page) | data


async def _download(
    download: Download, http_request: Request, request: PageRequest, form: Form
) -> ASGIApp:
    _require_access(download, request)
    return await download.respond(request)


def _signed_out(status: int, error: str | None = None, form: Form | None = None) -> Response:
    return render("signed_out.html", status, error=error, submitted=form or Form())


def _redirect(http_request: Request, url: str) -> Response:
    if SCRIPT_HEADER in http_request.headers:
        return Response(status_code=204, headers={"location": url})
    return RedirectResponse(url, 303)


class ConsoleApp:
    """The console's routes. `router` is the ASGI application."""

    def __init__(self, backend: Backend, sign_ins: SignIns) -> None:
        self._backend = backend
        self._sign_ins = sign_ins
        self._updates = live.LiveUpdates(backend, sign_ins)
        routes = [
            Route("/", Response(_signed_out(200).body, media_type="text/html"), methods=["GET"]),
            Route("/login/{token}", self._login),
            self._signed_in_route("/signout", self._sign_out, ("POST",)),
        ]
        for name, kind in _ASSETS.items():
            content = (files(__package__) / "static" / name).read_bytes()
            routes.append(Route(f"/{name}", Response(content, media_type=kind), methods=["GET"]))
        for page in (*pages.PAGES, *node_pages.PAGES):
            if isinstance(page, Download):
                routes.append(self._signed_in_route(page.path, partial(_download, page), ("GET",)))
            else:
                handler = partial(self._page, page)
                methods = ("GET", "POST") if page.submit else ("GET",)
                routes.append(self._signed_in_route(page.path, handler, methods, page.takes_files))
        self.router = Router(routes, redirect_slashes=False)

    async def _login(self, http_request: Request) -> Response:
        if http_request.method != "GET" or "sec-purpose" in http_request.headers:
            # A link preview or a prefetch must not use up the one-time link.
            return _signed_out(403)
        if (redeemed := self._sign_ins.redeem(http_request.path_params["token"])) is None:
            return _signed_out(403, "this link has been used, or has expired")
        cookie, sign_in = redeemed
        response = RedirectResponse(sign_in.home, 303)
        # With SameSite=strict, the browser would withhold the cookie after this redirect whenever
        # the link was clicked on another site.
        response.set_cookie(
            COOKIE, cookie, SIGN_IN_SECS, path=sign_in.base, httponly=True, samesite="lax"
        )
        return response

    async def _sign_out(self, http_request: Request, request: PageRequest, form: Form) -> Response:
        self._sign_ins.end(request.sign_in)
        self._updates.wake()
        response = _redirect(http_request, "/")
        response.delete_cookie(COOKIE, request.sign_in.base, httponly=True)
        return response

    def _signed_in_route(
        self, path: str, handler: Handler, methods: tuple[str, ...], takes_files: bool = False
    ) -> Route:
        """Make a route that requires a sign-in, and for a POST also the CSRF token."""

        async def endpoint(http_request: Request) -> ASGIApp:
            sign_in = self._sign_ins.find(http_request.cookies.get(COOKIE, ""))
            request = None
            if sign_in and sign_in.base == f"/c/{http_request.path_params['prefix']}":
                params, query = http_request.path_params, http_request.query_params
                profile = query.get("as", "").lower() or None
                request = PageRequest(
                    self._backend, sign_in, profile, path.format_map(params), params, query
                )
            if http_request.method != "POST":
                return await respond(http_request, request, Form())
            max_file_bytes = request.max_file_bytes if request and takes_files else 0
            try:
                async with read_form(http_request, max_file_bytes) as form:
                    renew_deadline(http_request.scope, UPLOAD_SECS if form.uploads else FORM_SECS)
                    return await respond(http_request, request, form)
            except Refused as error:
                return render("refused.html", 400, error=str(error), submitted=Form(), home=None)
            except ClientDisconnect:
                return Response(status_code=400)

        async def respond(
            http_request: Request, request: PageRequest | None, form: Form
        ) -> ASGIApp:
            if request is None:
                return _signed_out(403, "you are not signed in", form)
            try:
                csrf = request.sign_in.csrf.encode()
                if http_request.method == "POST" and not compare_digest(
                    form.text("csrf").encode(), csrf
                ):
                    why = "this form belongs to another sign-in; reload the page"
                    raise Refused("forbidden", why)
                return await handler(http_request, request, form)
            except _FAILURES as error:
                status, message = _explain(error, form)
                home = request.sign_in.home
                return render("refused.html", status, error=message, submitted=form, home=home)

        return Route("/c/{prefix}" + path, endpoint, methods=methods)

    async def _page(
        self, page: Page, http_request: Request, request: PageRequest, form: Form
    ) -> ASGIApp:
        _require_access(page, request)
        is_post, failure = http_request.method == "POST", None
        if not is_post and http_request.headers.get("accept") == live.MEDIA_TYPE:
            request = evolve(request, is_polling=True)
        if not is_post and (first_page := await pages.first_page(page, request)):
            return RedirectResponse(first_page, 303)
        current_path = request.path
        if page.submit and is_post:
            try:
                if form.is_truncated:
                    limit = request.max_file_bytes if page.takes_files else MAX_FORM_BYTES
                    raise Refused("too_long", f"the form is over its limit of {size(limit)}")
                return _redirect(http_request, await page.submit(request, form))
            except Unconfirmed as asked:
                url = request.same_page(current_path)
                return render("confirm.html", asked=asked, submitted=form, url=url)
            except _FAILURES as error:
                failure = error
        try:
            data = await _page_data(page, request)
        except _FAILURES as error:
            raise failure or error from None
        if request.is_polling:
            return partial(self._updates.serve, request.sign_in, partial(_page_data, page, request))
        status, message = _explain(failure, form) if failure else (200, None)
        return render(
            page.template,
            status,
            request=request,
            current_path=current_path,
            digest=live.digest(data),
            notice=request.take_notice(),
            error=message,
            error_field=failure.field if isinstance(failure, FieldError) else None,
            submitted=form,
            # After a storage error, the form may have taken effect. Keeping its idempotency key
            # makes it safe to send again.
            retry_key=form.optional("key") if status == 503 else None,
            **data,
        )

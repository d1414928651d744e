"""The web console, driven over plain HTTP as a browser without JavaScript would drive it."""

import http.client
import re
import secrets
from functools import cached_property
from html.parser import HTMLParser
from urllib.parse import quote, urlencode, urlsplit

from tests.support.daemon import Daemon, service


class Page(HTMLParser):
    """A reply, and what a test looks for in it."""

    def __init__(self, response):
        super().__init__()
        self.status, self.headers, self.body = response.status, response.headers, response.read()
        self.tags = []  # Each as (name, attributes).
        self.text = ""
        self.refusal = None
        self._in_refusal = False
        if self.headers.get_content_type() == "text/html":
            self.feed(self.body.decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if ("id", "error") in attrs:
            self.refusal, self._in_refusal = "", True

    def handle_endtag(self, tag):
        self._in_refusal = False

    def handle_data(self, data):
        self.text += data
        if self._in_refusal:
            self.refusal += data

    def values(self, name):
        """Return the values of the inputs and buttons that have this name."""
        return [attrs.get("value") for _, attrs in self.tags if attrs.get("name") == name]

    def attribute(self, name):
        return next((attrs[name] for _, attrs in self.tags if name in attrs), None)


def multipart(fields):
    """Encode a form as a browser does, with CRLF line ends. A file is given as (name, bytes)."""
    boundary, body = secrets.token_hex(16), b""
    lists = {name: value if isinstance(value, list) else [value] for name, value in fields.items()}
    for name, value in ((name, value) for name, values in lists.items() for value in values):
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, tuple):
            head, data = f'{head}; filename="{value[0]}"', value[1]
        else:
            data = str(value).replace("\n", "\r\n").encode()
        body += f"{head}\r\n\r\n".encode() + data + b"\r\n"
    return f"multipart/form-data; boundary={boundary}", body + f"--{boundary}--\r\n".encode()


def request(host, method, target, body=None, headers=None):
    connection = http.client.HTTPConnection(host, timeout=60)
    try:
        sent = {name: value for name, value in (headers or {}).items() if value is not None}
        connection.request(method, target, body, sent)
        return Page(connection.getresponse())
    finally:
        connection.close()


class Console:
    """One sign-in. In every method, the profile None is the operator."""

    def __init__(self, login_url):
        link = urlsplit(login_url)
        self.host = link.netloc
        self.welcome = request(self.host, "GET", link.path)
        assert self.welcome.status == 303, self.welcome.text
        self.cookie = self.welcome.headers["set-cookie"].partition(";")[0]
        self.base = self.welcome.headers["location"].rpartition("/")[0]
        self.csrf = self._home().values("csrf")[0]

    def _home(self):
        page = self.welcome
        while page.status == 303:
            page = request(
                self.host, "GET", page.headers["location"], None, {"Cookie": self.cookie}
            )
        return page

    def target(self, path, profile=None, **query):
        query = query if profile is None else {"as": profile, **query}
        return self.base + quote(path) + (f"?{urlencode(query)}" if query else "")

    def get(self, path, profile=None, headers=None, **query):
        headers = {"Cookie": self.cookie, **(headers or {})}
        return request(self.host, "GET", self.target(path, profile, **query), None, headers)

    def post(self, path, profile=None, headers=None, /, **fields):
        """A field or a header that is None is left out. A list is a field that repeats.

        If the console asks a question, the answer is yes, unless `confirmed` is given.
        """
        fields = {"csrf": self.csrf, "key": secrets.token_hex(8), **fields}
        kind, body = multipart({k: v for k, v in fields.items() if v is not None})
        usual = {"Cookie": self.cookie, "Origin": f"http://{self.host}", "Content-Type": kind}
        page = request(self.host, "POST", self.target(path, profile), body, usual | (headers or {}))
        if page.values("confirmed") and "confirmed" not in fields:
            [token] = page.values("confirmed")
            return self.post(path, profile, headers, **fields, confirmed=token)
        return page

    def buttons(self, task_id, profile):
        """The actions that the task's page offers. Empty, if the page itself is refused."""
        return set(self.get(f"/tasks/{task_id}", profile).values("action"))

    def do(self, task_id, profile, action, **fields):
        """Post an action, even one that is not offered. Returns the refusal's text, or None."""
        path = f"/tasks/{task_id}"
        if fields.get("version") is None:
            fields["version"] = self.get(path, profile).attribute("data-version") or 0
        if action == "approve" and "shown_price" not in fields:  # A browser sends the price shown.
            shown = re.search(rb'name="shown_price" value="(\d+)"', self.get(path, profile).body)
            fields["shown_price"] = shown[1].decode() if shown else ""
        if (data := fields.pop("data", None)) is not None:
            fields["data"] = ("artifact", data)
        page = self.post(path, profile, action=action, **fields)
        if page.status == 303:
            return None
        assert page.status < 500 and page.refusal, (page.status, page.body)
        return page.refusal


class MarketDaemon(Daemon):
    """A daemon with a market, a console and one paid service."""

    def __init__(self, directory, console="127.0.0.1:0"):
        super().__init__(directory, [service("summarize", 2500)])
        self.console = console

    def write_config(self):
        super().write_config()
        with self.config.open("a") as config:
            config.write("\n[market]\n" + (f'console = "{self.console}"\n' if self.console else ""))

    def link(self, owner=None):
        return self.json("market", "login", *(["--owner", owner] if owner else []))["url"]

    @cached_property
    def operator(self):
        return Console(self.link())

    def profile(self, name, credit=0, owner=None):
        assert self.operator.post("/profiles", name=name, owner=owner).status == 303
        if credit:
            done = self.operator.post("/profiles", action="deposit", name=name, amount=credit)
            assert done.status == 303
        return name

    def hire(self, client, provider, text="Some work", price=100):
        done = self.operator.post("/hire", client, provider=provider, text=text, price=price)
        assert done.status == 303, done.refusal
        return urlsplit(done.headers["location"]).path.rpartition("/")[2]

"""The paywall: a front end that sells services over HTTP to any x402 client.

`server` listens and applies the limits, `app` answers each request, and `replies` writes the
answers. The rules of a sale are in `provider/web_sales.py`.
"""

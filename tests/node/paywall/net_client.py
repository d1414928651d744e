"""Buys one URL with Net's PaymentHttpClient. The test signs, through standard input and output."""

import json
import sys

from net import PaymentHttpClient

policy, address, url = sys.argv[1:]


def sign(typed_data):
    print(json.dumps(json.loads(typed_data)), flush=True)
    return input()


client = PaymentHttpClient(
    policy,
    payment_signer_address=address,
    payment_signer=sign,
    destination_policy="public_or_loopback",
)
status, body = client.fetch_paid(url)
print(json.dumps([json.loads(status), body.decode()]))

"""The provider's side of prepaid balances. `wire/payments/prepaid.py` explains the terms."""

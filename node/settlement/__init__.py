"""Quotes, settlement and refunds."""

"""Settling real money through an x402 facilitator."""

"""Moving money: collecting payments and sending refunds and payouts, behind one `Settler`."""

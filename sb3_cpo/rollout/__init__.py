"""Acting, keeping episode accounts, and estimating what the current policy costs."""

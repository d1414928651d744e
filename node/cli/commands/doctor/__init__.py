"""The `doctor` command and its checks, which change nothing and never open the journal."""

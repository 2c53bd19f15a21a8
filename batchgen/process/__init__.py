"""The parent process, which starts an engine for each GPU and restarts those that crash."""

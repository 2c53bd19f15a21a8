"""Host logic without torch: requests, the scheduler, the page pool and stop rules."""

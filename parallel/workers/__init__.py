"""The worker pool: one long-lived process per device."""

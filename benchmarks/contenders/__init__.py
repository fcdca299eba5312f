"""Each module trains one `Job` in a process of its own, and reports through a `Clock`."""

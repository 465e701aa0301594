"""`hsastream selftest`: checks of a device, each in a process of its own, and a report to paste."""

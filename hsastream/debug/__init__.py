"""What watches a device's work: checking mode, traces and the launch log."""

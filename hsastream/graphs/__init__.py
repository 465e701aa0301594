"""Joins bound work into what one launch replays."""

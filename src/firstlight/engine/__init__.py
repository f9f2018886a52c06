"""Schedules, runs and records: from requests to tokens and text."""

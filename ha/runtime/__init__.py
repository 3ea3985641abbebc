"""Joins the core to the adapters: events in, actions out."""

"""Keeps track of the state that sequences leave behind."""

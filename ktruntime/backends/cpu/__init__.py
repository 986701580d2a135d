"""The CPU back end: it records kernel calls, which the pool then replays."""

"""Runs requests together, and checks the pages after every step."""

from collections import defaultdict
from unittest import mock

import ktruntime
from stepping import inner


def behind_an_engine(model, folder, **options):
    """As `ktruntime.load`, with a model that is loaded already."""
    with mock.patch("ktruntime.loading.load_model", lambda *_: model):
        return ktruntime.load(folder, **options)


def answers(loaded, requests):
    """Each request's scores and updates, without what depends on the cache or on chunks."""
    engine = inner(loaded)
    for request in requests:
        engine.submit(request)
    found = defaultdict(list)
    while engine.busy:
        for update in engine.step():
            if update.prompt_scores is None:
                found[update.id].append(update._replace(cached=0))
            else:
                found[update.id] += update.prompt_scores
        engine.scheduler.audit()
    return [found[request.id] for request in requests]


def acceptance(loaded):
    speculator = inner(loaded).speculator
    return speculator.accepted / speculator.drafted

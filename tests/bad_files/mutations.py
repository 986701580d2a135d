"""Random changes to a file: to its bytes, or to the values in it."""

import copy
import io
import json
import tarfile

WHOLE = [-1, 0, 1, 2, 3, 7, 127, 1024, 4096, 1 << 16, 10**9, 2**31, 2**32 - 1, 2**63, 10**400]
REAL = [0.0, -0.0, 0.5, 1 + 1e-15, 1e-15, 1e15, 1e-320, 1e308, float("inf"), float("nan")]
TEXT = ["", " ", "x", "..", "../x", "/x", "a/b", "\0", "\ud800", "汉", "1" * 5000, "{}", "2"]
OTHER = [None, True, False, [], {}, [[]], [0], ["x"], {"x": None}]
NAMES = ["manifest.json", "config.json", "x" * 300, "../x", "a/b", "汉.txt", "ktconvert-staging"]


def mutate_bytes(data, random):
    """Half of the changes are near the start, where lengths and counts are."""
    place = random.randint(0, random.choice([len(data), min(len(data), 2000)]))
    number = (random.choice(WHOLE) % 2**64).to_bytes(8, "little")
    new = random.choice([random.randbytes(random.randint(1, 4)), number, number[:4], b""])
    replaced = random.choice([len(new)] * 6 + [0, 1, 50, len(data)])
    return data[:place] + new + data[place + replaced :]


def mutate_json(data, random):
    try:
        document = [json.loads(data)]
    except ValueError:
        return mutate_bytes(data, random)
    if random.random() < 0.05:
        return mutate_bytes(data, random)
    for _ in range(random.choice([1, 1, 2, 4])):
        parent, key = _pick(document, random)
        action = random.random()
        if action < 0.1 and parent is not document:
            del parent[key]
        elif action < 0.2 and isinstance(parent, dict):
            parent[_similar(key, random)] = parent.pop(key)
        elif action < 0.3:
            source, other = _pick(document, random)
            parent[key] = copy.deepcopy(source[other])
        elif action < 0.5:
            parent[key] = copy.deepcopy(random.choice(WHOLE + REAL + TEXT + OTHER))
        else:
            parent[key] = _similar(parent[key], random)
    return json.dumps(document[0]).encode()


def _pick(document, random):
    """A random walk, so that one long list does not draw all the changes."""
    parent, key, depth = document, 0, 0
    while isinstance(node := parent[key], dict | list) and node:
        if depth and random.random() < 0.15:
            break
        parent, depth = node, depth + 1
        key = random.choice(list(node)) if isinstance(node, dict) else random.randrange(len(node))
    return parent, key


def _similar(value, random):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([*WHOLE, *[value + 1, value - 1, value * 2, value // 2] * 3])
    if isinstance(value, float):
        return random.choice([*REAL, value * 2, value / 2])
    if isinstance(value, str):
        place = random.randint(0, len(value))
        return random.choice([random.choice(TEXT), value[:place], _with_digits(value, random)])
    if isinstance(value, list):
        return random.choice([value * 2, value[:-1], value[::-1]])
    return copy.deepcopy(random.choice(OTHER))


def _with_digits(text, random):
    digits = random.choice(["0", "1", "9", "1" * 5000])
    return "".join(digits if letter.isdigit() else letter for letter in text)[:10_000]


def mutate_tar(data, random):
    """A changed header gets its checksum right, or it would never be looked at."""
    starts = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    if not starts or random.random() < 0.2:
        return mutate_bytes(data, random)
    start = random.choice(starts)
    try:
        header = tarfile.TarInfo.frombuf(data[start : start + 512], "utf-8", "replace")
    except tarfile.TarError:
        return mutate_bytes(data, random)
    field, choices = random.choice(
        [
            ("name", NAMES),
            ("size", [-512, *WHOLE[:-1]]),
            ("type", [bytes([kind]) for kind in b"\001256LKSxg"]),
            ("mtime", WHOLE[1:-1]),
            ("pax_headers", [{"size": "-1"}, {"path": "../x"}, {"GNU.sparse.size": "9" * 15}]),
        ]
    )
    setattr(header, field, random.choice(choices))
    new = header.tobuf(tarfile.GNU_FORMAT if field == "size" else tarfile.PAX_FORMAT)
    return data[:start] + new + data[start + random.choice([0, 512, 512]) :]


def tar_of(files, *headers):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name in sorted(files, key=lambda name: name != "manifest.json"):
            header = tarfile.TarInfo(name)
            header.size = len(files[name])
            tar.addfile(header, io.BytesIO(files[name]))
        for header in headers:
            tar.addfile(header)
    return data.getvalue()

"""Allocates KV pages, and keeps full ones in a tree of token prefixes (a radix cache)."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from ktformats.blocks.state import PAGE, pages_for


@dataclass(eq=False)
class Node:
    """A page in the tree. Its key is its token ids themselves, so a hit cannot be a collision."""

    page: int
    tokens: tuple[int, ...]  # fewer than PAGE only in a leaf that nobody uses
    parent: "Node | None"
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    users: int = 0


@dataclass(eq=False)
class Table:
    """One sequence's pages: first the read-only ones of `shared`, then its own."""

    pages: list[int] = field(default_factory=list)
    shared: list[Node] = field(default_factory=list)
    filled: int = 0  # positions whose keys and values are in the pages


class PageCache:
    def __init__(self, pages: int, keep_prefixes: bool = True) -> None:
        self.total = pages
        self._keep_prefixes = keep_prefixes
        self._free = list(reversed(range(pages)))  # a stack: touched memory is reused first
        self._root = Node(-1, (), None)
        # Unused nodes, oldest first. A child always precedes its parent, so leaves go first.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def reuse(self, table: Table, tokens: list[int], limit: int, leaves: bool = True) -> None:
        """Moves the table on over as many of the first `limit` tokens as the tree holds.

        Looking among unfinished `leaves` takes a search, where full pages take a lookup.
        """
        while True:
            start = len(table.shared) * PAGE
            wanted = tuple(tokens[start : min(start + PAGE, limit)])
            node = self._last(table).children.get(wanted) if len(wanted) == PAGE else None
            if node is None:
                break
            self._share(table, node)
            table.filled = max(table.filled, start + PAGE)
        if leaves and len(table.pages) == len(table.shared):
            self._take_over_leaf(table, wanted)

    def missing(self, table: Table, tokens: int) -> int:
        """How many more pages the table needs for that many positions."""
        return pages_for(tokens) - len(table.pages)

    def room(self, table: Table) -> int:
        """The most positions that the table could grow to."""
        return (len(table.pages) + self.available) * PAGE

    def grow(self, table: Table, tokens: int) -> bool:
        """Makes room for that many positions, or changes nothing and returns False."""
        if tokens > self.room(table):
            return False
        for _ in range(self.missing(table, tokens)):
            page = self._free.pop() if self._free else self._remove(next(iter(self._idle)))
            table.pages.append(page)
        return True

    def commit(self, table: Table, tokens: list[int], filled: int, trim: bool) -> None:
        """Accepts a step's writes up to `filled`. `trim` frees the pages of rejected drafts."""
        table.filled = filled
        while trim and self.missing(table, filled) < 0:
            self._free.append(table.pages.pop())
        # Full pages go into the tree, and can no longer be rolled back.
        while self._keep_prefixes and (index := len(table.shared)) < table.filled // PAGE:
            key, parent = tuple(tokens[index * PAGE : (index + 1) * PAGE]), self._last(table)
            self._share(
                table, parent.children.setdefault(key, Node(table.pages[index], key, parent))
            )

    def release(self, table: Table, tokens: list[int]) -> None:
        own, parent = table.pages[len(table.shared) :], self._last(table)
        rest = tuple(tokens[len(table.shared) * PAGE : table.filled])
        if self._keep_prefixes and rest and rest not in parent.children:
            parent.children[rest] = leaf = Node(own.pop(0), rest, parent)
            self._idle[leaf] = None
        self._free += reversed(own)
        for node in reversed(table.shared):
            node.users -= 1
            if not node.users:
                self._idle[node] = None
        table.pages, table.shared, table.filled = [], [], 0

    def audit(self, tables: list[Table]) -> None:
        """Raises unless every page is in exactly one place, given all the tables in use."""
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
        own = [page for table in tables for page in table.pages[len(table.shared) :]]
        users = Counter(node for table in tables for node in table.shared)
        if sorted(self._free + own + [node.page for node in nodes]) != list(range(self.total)):
            raise AssertionError("A KV page is lost or has two owners.")
        if any(node.users != users[node] for node in nodes):
            raise AssertionError("A KV page has the wrong number of users.")
        if self._idle.keys() != {node for node in nodes if not node.users}:
            raise AssertionError("The list of unused KV pages is wrong.")

    def _last(self, table: Table) -> Node:
        return table.shared[-1] if table.shared else self._root

    def _share(self, table: Table, node: Node) -> None:
        """Makes the node the table's next shared page, in place of any copy of its own."""
        index = len(table.shared)
        self._free += [page for page in table.pages[index : index + 1] if page != node.page]
        table.pages[index : index + 1] = [node.page]
        table.shared.append(node)
        node.users += 1
        self._idle.pop(node, None)

    def _take_over_leaf(self, table: Table, wanted: tuple[int, ...]) -> None:
        """Continues inside an unused last page, if that keeps at least half of what it holds."""
        best, longest = None, 0
        for node in self._last(table).children.values():
            if not node.users and not node.children:
                length = sum(takewhile(bool, map(eq, node.tokens, wanted)))
                if length > longest and 2 * length >= len(node.tokens):
                    best, longest = node, length
        if best:
            table.pages.append(self._remove(best))
            table.filled += longest

    def _remove(self, leaf: Node) -> int:
        assert leaf.parent and not leaf.children
        del self._idle[leaf], leaf.parent.children[leaf.tokens]
        return leaf.page

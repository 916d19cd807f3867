"""Keys and values of earlier requests, so that a later turn runs only its new tokens.

The cache is a radix tree: each node holds a run of tokens, and a path from a root spells a sequence
that was run. Adding a sequence that leaves a node part-way splits that node, so a shared prefix is
stored once.

When the cache is full, the least recently used node goes. It must be a leaf, as a node is of no use
without its ancestors. Using a path therefore marks its nodes from the leaf upwards, which keeps
every parent newer than its children.

A recurrent state cannot be cut back to a prefix, so such a model resumes only where a snapshot of
its state was taken. A snapshot is as large as many tokens' keys and values, and that of an earlier
turn is seldom wanted again. So snapshots age by themselves: using a path does not renew them.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor

from rollbook_core.models.kernels.recurrent import State
from rollbook_core.models.prefix_tree import shared_length
from rollbook_core.types import Experts, Ids


class _Snapshot:
    """The recurrent state after a node's last token, or an empty one."""

    def __init__(self) -> None:
        self.state: State = {}

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self.state.values())


class _Node:
    """A run of tokens, with their [tokens, features] keys and values."""

    def __init__(
        self, tokens: Ids, entries: Tensor, experts: Experts | None, siblings: dict[int, "_Node"]
    ) -> None:
        self.hold(tokens, entries, experts)
        self.siblings, self.snapshot = siblings, _Snapshot()
        self.children: dict[int, _Node] = {}
        siblings[int(tokens[0])] = self

    def hold(self, tokens: Ids, entries: Tensor, experts: Experts | None) -> None:
        # Copies, as a view would keep all of a larger tensor alive.
        self.tokens, self.entries = tokens, entries.clone()
        self.experts = None if experts is None else experts.copy()

    @property
    def bytes(self) -> int:
        """A model without attention has no entries, and its nodes must still be forgotten."""
        return max(self.entries.nbytes, 4 * len(self.tokens))

    def part(self, which: slice) -> tuple[Ids, Tensor, Experts | None]:
        experts = None if self.experts is None else self.experts[which]
        return self.tokens[which], self.entries[which], experts


class PrefixCache:
    """A radix tree for one policy version, which forgets what was used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self.bytes = 0
        self._roots: dict[int, _Node] = {}
        # A node comes after its snapshot and before its parent, so nothing depends on the first.
        self._by_last_use: OrderedDict[_Node | _Snapshot, None] = OrderedDict()

    def find(self, tokens: Ids) -> list[Tensor]:
        """Return the entries of the longest known prefix, in pieces."""
        path = self._walk(tokens)
        self._touch([node for node, _ in path])
        return [node.entries[:shared] for node, shared in path]

    def find_experts(self, tokens: Ids) -> list[Experts]:
        """Return the experts with which those entries were computed, likewise."""
        path = self._walk(tokens)
        return [node.experts[:shared] for node, shared in path if node.experts is not None]

    def find_state(self, tokens: Ids) -> tuple[int, State]:
        """Return the length of the longest prefix that has a snapshot, and that state."""
        path = [node for node, shared in self._walk(tokens) if shared == len(node.tokens)]
        while path and not path[-1].snapshot.state:
            path.pop()
        if not path:
            return 0, {}
        self._touch([*path, path[-1].snapshot])
        return sum(len(node.tokens) for node in path), path[-1].snapshot.state

    def add_state(self, tokens: Ids, state: State) -> None:
        """Keep a copy of the state after these tokens, if their entries are known."""
        path = self._walk(tokens)
        if not state or sum(shared for _, shared in path) < len(tokens):
            return
        nodes = self._ending_with(path)
        snapshot = nodes[-1].snapshot
        if not snapshot.state:
            snapshot.state = {key: part.clone() for key, part in state.items()}
            self.bytes += snapshot.bytes
        self._touch([*nodes, snapshot])
        self._make_room()

    def add(
        self, tokens: Ids, entries_from: Callable[[int], Tensor], experts: Experts | None = None
    ) -> None:
        """Remember a sequence. `entries_from(n)` gives the entries of `tokens[n:]`."""
        if not self.max_bytes:
            return
        path = self._walk(tokens)
        nodes, known = [node for node, _ in path], sum(shared for _, shared in path)
        if known < len(tokens):
            nodes = self._ending_with(path)
            siblings = nodes[-1].children if nodes else self._roots
            experts = None if experts is None else experts[known:]
            nodes.append(_Node(tokens[known:], entries_from(known), experts, siblings))
            self.bytes += nodes[-1].bytes
        self._touch(nodes)
        self._make_room()

    def _make_room(self) -> None:
        while self.bytes > self.max_bytes:
            oldest, _ = self._by_last_use.popitem(last=False)
            if isinstance(oldest, _Snapshot):
                self.bytes -= oldest.bytes
                oldest.state = {}
            else:
                del oldest.siblings[int(oldest.tokens[0])]
                self.bytes -= oldest.bytes

    def _ending_with(self, path: list[tuple[_Node, int]]) -> list[_Node]:
        """Return the nodes of a walk, with the last one split where the walk ends."""
        nodes = [node for node, _ in path]
        if path and path[-1][1] < len(nodes[-1].tokens):
            nodes[-1] = self._split(*path[-1])
        return nodes

    def _walk(self, tokens: Ids) -> list[tuple[_Node, int]]:
        """Return the nodes that spell a prefix, and how many tokens of each belong to it."""
        path, choices = [], self._roots
        while len(tokens) and (node := choices.get(int(tokens[0]))):
            shared = shared_length(node.tokens, tokens)
            path.append((node, shared))
            tokens, choices = tokens[shared:], node.children if shared == len(node.tokens) else {}
        return path

    def _split(self, node: _Node, length: int) -> _Node:
        """Give a node's first tokens to a new parent, and return that."""
        head = _Node(*node.part(slice(length)), node.siblings)
        node.hold(*node.part(slice(length, None)))
        node.siblings = head.children
        head.children[int(node.tokens[0])] = node
        return head

    def _touch(self, path: Sequence[_Node | _Snapshot]) -> None:
        for node in reversed(path):
            self._by_last_use[node] = None
            self._by_last_use.move_to_end(node)

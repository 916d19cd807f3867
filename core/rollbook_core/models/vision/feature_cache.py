"""What a vision encoder made of recent pictures."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor


class FeatureCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.bytes = max_bytes, 0
        self._by_last_use: OrderedDict[int, Tensor] = OrderedDict()

    def get(self, mark: int, compute: Callable[[], Tensor]) -> Tensor:
        if mark not in self._by_last_use:
            with torch.no_grad():
                self._by_last_use[mark] = compute()
            self.bytes += self._by_last_use[mark].nbytes
        self._by_last_use.move_to_end(mark)
        features = self._by_last_use[mark]
        while self.bytes > self._max_bytes:
            self.bytes -= self._by_last_use.popitem(last=False)[1].nbytes
        return features

    def clear(self) -> None:
        self._by_last_use.clear()
        self.bytes = 0

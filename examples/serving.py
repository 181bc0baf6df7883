"""Serve a stack: cache each user's history once, append new events, and rank candidates against the cache."""

import torch
from torch import nn

from hstu_ops import CacheFullError, HSTUConfig, HSTUStack, PagedKVCache

ITEMS = 1000


class Ranker:
    """An untrained model behind a cache that evicts its earliest users."""

    def __init__(self, device: str) -> None:
        config = HSTUConfig(64, num_heads=2, hidden_dim=32, attention_dim=32, max_seq_len=512, num_layers=2)
        self.items = nn.Embedding(ITEMS, 64, device=device)
        self.stack = HSTUStack(config, device=device).eval()
        self.head = nn.Linear(64, 1, device=device)
        self.cache = PagedKVCache(config, num_pages=10, page_size=64, device=device)

    def embed(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One sequence, as a (values, offsets) pair."""
        return self.items(ids), ids.new_tensor([0, len(ids)])

    def observe(self, user: str, history: torch.Tensor) -> None:
        """Bring the cache up to date with a user's whole history, encoding only the events that it lacks."""
        while True:
            try:
                if user in self.cache:
                    self.stack.append(self.cache, [user], self.embed(history[self.cache.lengths([user])[0] :]))
                else:
                    self.stack.prefill(self.cache, [user], self.embed(history))
                return
            except CacheFullError:
                others = [other for other in self.cache.users() if other != user]
                if not others:
                    raise
                self.cache.free(others[:1])

    def score(self, user: str, candidates: torch.Tensor) -> torch.Tensor:
        encoded, _ = self.stack.score_candidates(self.cache.snapshot([user]), self.embed(candidates))
        return self.head(encoded)[:, 0]

    def score_without_cache(self, history: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
        """What training computes."""
        encoded, _ = self.stack(self.embed(torch.cat([history, candidates])), history.new_tensor([len(candidates)]))
        return self.head(encoded[len(history) :])[:, 0]


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranker = Ranker(device)
    events = {user: torch.randint(ITEMS, (300,), device=device) for user in ("ann", "bo", "cy")}
    candidates = torch.arange(ITEMS, device=device)
    for user, seen in ("ann", 250), ("bo", 200), ("ann", 260), ("cy", 300), ("bo", 203):
        history = events[user][:seen]
        ranker.observe(user, history)
        scores = ranker.score(user, candidates)
        torch.testing.assert_close(scores, ranker.score_without_cache(history, candidates), rtol=0, atol=1e-4)
        print(f"{user}, {seen} events: top items {scores.topk(3).indices.tolist()}; cached: {ranker.cache.users()}")


if __name__ == "__main__":
    main()

"""RePlay's SASRec, tuned for a CPU or a GPU. Runs in RePlay's own environment: python replay_sasrec.py LINES GOAL.

Trains on all but each line's last item until NDCG@10 on that item reaches GOAL, and prints its timings as JSON.
Only the training steps count towards `training_seconds`.
"""

import json
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import torch
from replay.data import FeatureHint, FeatureSource, FeatureType
from replay.data.nn import TensorFeatureInfo, TensorFeatureSource, TensorSchema
from replay.nn.sequential import SasRec
from replay.nn.transform import TargetAwareAdaptiveTrimTransform

LENGTH, WIDTH, BATCH, MAX_EPOCHS = 50, 64, 256, 60
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

codes: dict[str, int] = {}
lines = [line.split()[1:] for line in Path(sys.argv[1]).read_text().splitlines()]
sequences = sorted(([codes.setdefault(item, len(codes)) for item in line] for line in lines), key=len)
padding = len(codes)
padded = torch.tensor([([padding] * (LENGTH + 2) + items)[-LENGTH - 2 :] for items in sequences], device=DEVICE)
lengths = torch.tensor([len(items) for items in sequences], device=DEVICE)
seen = torch.tensor([(row, code) for row, items in enumerate(sequences) for code in items[:-1]], device=DEVICE).T
seen_starts = [0, *(lengths - 1).cumsum(0).tolist()]

item = TensorFeatureInfo(
    "item_id",
    is_seq=True,
    feature_type=FeatureType.CATEGORICAL,
    embedding_dim=WIDTH,
    padding_value=padding,
    cardinality=padding,
    feature_hint=FeatureHint.ITEM_ID,
    feature_sources=[TensorFeatureSource(FeatureSource.INTERACTIONS, "item_id")],
)
torch.manual_seed(0)
model = SasRec.from_params(TensorSchema([item]), WIDTH, 2, 2, max_sequence_length=LENGTH, dropout=0.5).to(DEVICE)
optimiser = torch.optim.Adam(model.parameters(), lr=4e-3, betas=(0.9, 0.98), fused=True)
trim = TargetAwareAdaptiveTrimTransform(["item_id", "labels"], "padding_mask", "target_padding_mask")


def trimmed(inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    masks = {"padding_mask": inputs != padding, "target_padding_mask": inputs != padding}
    return trim({"item_id": inputs, "labels": labels, **masks})


def train_epoch() -> None:
    model.train()
    batches = torch.argsort(lengths + torch.rand(len(lengths), device=DEVICE)).split(BATCH)  # like lengths together
    for index in torch.randperm(len(batches)):
        batch = trimmed(padded[batches[index], :-2], padded[batches[index], 1:-1])
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(
                {"item_id": batch["item_id"]},
                batch["padding_mask"],
                positive_labels=batch["labels"][..., None],
                target_padding_mask=batch["target_padding_mask"][..., None],
            )
        optimiser.zero_grad()
        output["loss"].backward()
        optimiser.step()
    output["loss"].item()  # a GPU must finish before the clock is read


@torch.no_grad()
def top_ten(size: int = BATCH) -> torch.Tensor:
    model.eval()
    lists = []
    for start in range(0, len(padded), size):
        rows = padded[start : start + size]
        batch = trimmed(rows[:, 1:-1], rows[:, 2:])
        logits = model({"item_id": batch["item_id"]}, batch["padding_mask"])["logits"]
        own = slice(seen_starts[start], seen_starts[min(start + size, len(padded))])
        logits[seen[0, own] - start, seen[1, own]] = -torch.inf
        lists.append(logits.topk(10).indices)
    return torch.cat(lists).cpu()


def top_ten_seconds(bf16: bool) -> float:
    """At the best batch size."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
        return min(min(timeit.repeat(partial(top_ten, size), number=1, repeat=3)) for size in (256, 1024, 4096))


result = {"training_seconds": 0.0, "ndcg@10": 0.0, "epochs": 0}
while result["ndcg@10"] < float(sys.argv[2]) and result["epochs"] < MAX_EPOCHS:
    started = time.perf_counter()
    train_epoch()
    trained = time.perf_counter()
    hits = top_ten() == padded[:, -1:].cpu()
    result["ndcg@10"] = float((hits / torch.log2(torch.arange(2.0, 12.0))).sum() / len(hits))
    result["training_seconds"] += trained - started
    result["epochs"] += 1
    print(result, file=sys.stderr)
print(json.dumps(result | {"top_ten_fp32": top_ten_seconds(False), "top_ten_bf16": top_ten_seconds(True)}))

"""Other loaders on the same tokens, each in seconds a batch."""

import os
import shutil

import numpy as np
import torch

from benchmarks import corpora
from benchmarks.measure import BS, SCRATCH, SEQ_LEN, per_batch


def timed(make_batches):
    return per_batch(make_batches, most=200, repeats=3)


def blocks(size):
    tokens = corpora.all_tokens(corpora.store(size))
    return tokens[: len(tokens) // (SEQ_LEN + 1) * (SEQ_LEN + 1)].reshape(-1, SEQ_LEN + 1)


def as_batches(loader):
    return ((block[:, :-1].long().contiguous(), block[:, 1:].long().contiguous()) for block in loader)


def ready_tensors(size):
    from fastai.text.data import LMDataLoader

    store = corpora.store(size)
    lengths = store.lengths.tolist()
    articles = list(torch.from_numpy(corpora.all_tokens(store).astype(np.int64)).split(lengths))
    loader = LMDataLoader(articles, lens=lengths, bs=BS, seq_len=SEQ_LEN, shuffle=True)
    return timed(lambda: loader)


def from_df(size):
    import pandas as pd
    from fastai.text.all import BaseTokenizer, TextDataLoaders

    store = corpora.store(size)
    frame = pd.DataFrame({"text": list(map(store.preprocessor.decode, store))})
    dls = TextDataLoaders.from_df(frame, is_lm=True, tok_tfm=BaseTokenizer(), bs=BS, seq_len=SEQ_LEN)
    return timed(lambda: dls.train)


def nanogpt(size):
    "Random windows of a memmap, a row at a time."
    tokens = np.memmap(corpora.store(size).path / "tokens.bin", np.uint16, "r")

    def rows(starts):
        return torch.stack([torch.from_numpy(tokens[at : at + SEQ_LEN].astype(np.int64)) for at in starts.tolist()])

    def batches():
        while True:
            starts = torch.randint(len(tokens) - SEQ_LEN, (BS,))
            yield rows(starts), rows(starts + 1)

    return timed(batches)


def litdata(size):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import StoreCache

    shutil.rmtree(folder := SCRATCH / "litdata", ignore_errors=True)
    folder.mkdir()
    writer, rows = StoreCache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader()), blocks(size)
    for i, start in enumerate(range(0, len(rows), 1000)):
        writer[i] = torch.from_numpy(rows[start : start + 1000].astype(np.int32)).flatten()
    writer.done()
    writer.merge()
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(block_size=SEQ_LEN + 1), shuffle=True)
    return timed(lambda: as_batches(StreamingDataLoader(dataset, batch_size=BS)))


def datasets(size):
    import pyarrow as pa
    from datasets import Dataset, disable_progress_bars, load_from_disk

    disable_progress_bars()
    column = pa.FixedSizeListArray.from_arrays(blocks(size).astype(np.int32).ravel(), SEQ_LEN + 1)
    Dataset(pa.table({"ids": column})).save_to_disk(SCRATCH / "datasets")
    dataset = load_from_disk(SCRATCH / "datasets").with_format("torch")
    return timed(lambda: as_batches(batch["ids"] for batch in dataset.shuffle(keep_in_memory=True).iter(BS)))


READY, FROM_DF = "fastai 2 `LMDataLoader`, ready tensors", "fastai 2 `TextDataLoaders.from_df`"
PEERS = {  # each with the corpora that it runs on, or None for all
    "nanoGPT-style memmap loop": (nanogpt, None),
    "litdata `TokensLoader`": (litdata, None),
    "Hugging Face `datasets`": (datasets, None),
    READY: (ready_tensors, None),
    FROM_DF: (from_df, ["50k"]),
}

"""Text from a trained language model."""

import pytest
import torch
from learners import frame, lm, weights
from tiny_causal import tiny, tiny_dls

from fastai_lmfast import Checkpoint, FastTextDataLoaders, SaveCheckpoint, causal_lm_learner, generate


def test_generate_is_a_plain_loop_over_the_whole_text_and_leaves_the_learner_alone():
    (learn := lm(dls := FastTextDataLoaders.from_df(frame(), is_lm=True, bs=4))).fit(1, cbs=SaveCheckpoint("run"))
    for p in learn.model.parameters():
        p.data.normal_(0, 1)  # so that the likeliest token keeps changing
    learn.model[1].decoder.bias.data[[i for i, token in enumerate(dls.vocab) if token.startswith("xx")]] = -100
    learn.export()
    ids = dls.preprocessor.encode("the cat")
    for _ in range(20):
        learn.model.eval().reset()
        ids.append(int(learn.model(torch.tensor([ids]))[0][0, -1].argmax()))
    before = weights(learn.model.train()), learn.model[0].hidden
    for source in learn, "export.pkl", Checkpoint.open("export.pkl"):
        assert generate(source, "the cat", 20, temperature=0) == dls.preprocessor.decode(ids[1:])
    assert len(set(ids[3:])) > 1
    assert (weights(learn), learn.model.training) == (before[0], True)
    assert learn.model[0].hidden is before[1]
    assert generate(learn, "the cat", 20, top_p=1e-9) == generate(learn, "the cat", 20, temperature=0)
    assert generate("run", "The", seed=1) == generate("run", "The", seed=1) != generate("run", "The", seed=2)
    learn.model[1].decoder.bias.data[dls.vocab.index("xxbos")] = 100
    assert generate(learn, "the cat") == "the cat"
    for wrong in {"temperature": -1}, {"top_p": 0}, {"n_tokens": -1}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            generate(learn, "the", **wrong)


def test_a_transformers_text_is_a_plain_loops_also_past_its_context():
    learn = causal_lm_learner(dls := tiny_dls(seq_len=8), model := tiny(n_positions=8, vocab_size=17))
    ids = [2, 4]
    while len(ids) < 14 and (token := int(model.eval()(torch.tensor([ids[-8:]])).logits[0, -1].argmax())):
        ids.append(token)
    assert len(ids) > 9
    assert generate(learn, "the cat", 12, temperature=0) == dls.preprocessor.decode(ids)

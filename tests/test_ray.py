"""A real Ray cluster, on loopback, in a process of its own."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from helpers import files_of, posix_only, random_store, run, sentences

pytestmark = posix_only("Ray")

# By default Ray asks cloud metadata services and a public DNS server about the machine. These settings stop that.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TPU_NAME": "none",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "none",
    "TPU_TOPOLOGY": "none",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
# Ray lowers its workers' priority, which starves them while other tests fill the cores.
FAIR_SHARE = {"RAY_worker_niceness": "0"}


def train(config):
    import fastai.text.all as fa
    import ray.train
    from learners import Watch, lm, weights

    from fastai_lmfast import FastLMDataLoaders, SaveCheckpoint, get_settings

    rank, root = ray.train.get_context().get_world_rank(), Path(config["root"])

    def die_once(cb):
        if rank == 1 and cb.training and cb.train_iter == 5 and not (root / "killed").exists():
            (root / "killed").touch()
            os.kill(os.getpid(), 9)

    learn = lm(FastLMDataLoaders.from_store(config["store"], bs=2, seq_len=20))
    own_disk = Path(tempfile.mkdtemp(dir=root), "run")  # so that the checkpoint can only come back through Ray
    learn.fit(2, cbs=[SaveCheckpoint(own_disk, every=2), watch := Watch(), fa.Callback(before_batch=die_once)])
    result = {"seed": get_settings().seed, "trained": watch.trained, "weights": weights(learn)}
    (root / f"rank{rank}.json").write_text(json.dumps(result))


def on_the_cluster(ray_dir):
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig

    from fastai_lmfast import Checkpoint, FastLMDataLoader, build_store, get_settings, set_settings
    from fastai_lmfast import ray as ours

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=200_000_000,
        _temp_dir=ray_dir,
    )
    try:
        set_settings(seed=41)
        rules = [lambda text: f"{text} seed{get_settings().seed}"]
        assert "seed41" in ours.build_store(sentences(2000), "far", rules=rules).vocab
        assert files_of(build_store(sentences(2000), "near", rules=rules).path) == files_of("far")

        store = random_store(24, "store")
        dl = FastLMDataLoader(store, 2, collate_fn=lambda batch: get_settings().seed)
        assert ray.get(ray.remote(lambda dl: next(iter(dl))).remote(dl)) == 41

        result = ours.TorchTrainer(
            train,
            train_loop_config={"store": store, "root": os.getcwd()},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=os.path.abspath("ray"), failure_config=FailureConfig(max_failures=1)),
        ).fit()
        assert Checkpoint.open(result.checkpoint.path).meta["finished"]
        assert result.metrics["valid_loss"] > 0

        trainer = ours.TorchTrainer(
            train,
            train_loop_config={"store": store},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=os.path.abspath("ray")),
        )
        os.rename("store", "not-shared")
        with pytest.raises(Exception, match="every node shares"):
            trainer.fit()
    finally:
        ray.shutdown()


@pytest.mark.slow
def test_a_build_and_a_training_run_that_loses_a_worker():
    from learners import Watch, lm

    from fastai_lmfast import FastLMDataLoaders

    (home := Path("home").absolute()).mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ray_dir = tempfile.mkdtemp()  # pytest's folder is too long a name for Ray's sockets
    try:
        env = {**OFFLINE, **FAIR_SHARE, "HOME": str(home)}
        run(f"from test_ray import on_the_cluster; on_the_cluster({ray_dir!r})", env=env)
    finally:
        shutil.rmtree(ray_dir, ignore_errors=True)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert (Path("killed").exists(), first["seed"], second["seed"]) == (True, 41, 41)
    assert first["weights"] == second["weights"]
    lm(FastLMDataLoaders.from_store(random_store(24), bs=4, seq_len=20, seed=41)).fit(2, cbs=(watch := Watch()))
    resumed = [a + b for a, b in zip(*([x for epoch in r["trained"] for x in epoch] for r in (first, second)))]
    alone = [x for epoch in watch.trained for x in epoch]
    assert resumed in (alone[2:], alone[4:])  # Ray may not have stored the last checkpoint before the kill

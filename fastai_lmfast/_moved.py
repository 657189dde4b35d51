"""Where to find what released exports and pickles name by a path that no longer exists.

Python asks this finder only for a module that it can't find itself, so nothing is imported before a pickle needs it.
"""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the one that has its names now.
MOVED = {
    "callback.answers": "callback.answer_loss",
    "callback.fraction": "callback.data_fraction",
    "callback.lazy": "callback.lazy_checkpoint",
    "callback.save": "callback.save_checkpoint",
    "callback.step": "callback.fast_step",
    "data.base": "data.batch_loader",
    "data.block": "data.text_block",
    "data.block_loader": "data.lm_dataloader",
    "data.chat": "data.chat_dataloaders",
    "data.dataset": "data.store_dataset",
    "data.labelled": "data.labelled_texts",
    "data.learner": "data.learner_patches",
    "data.loader": "data.lm_dataloader",
    "data.loaders": "data.lm_dataloaders",
    "data.sorted": "data.sorted_dl",
    "data.text_loaders": "data.text_dataloaders",
    "data.transform": "data.store_text",
    "data.whole": "data.batch_loader",
    "fit.causal": "pretrained.causal",
    "fit.encoder": "pretrained.encoder",
    "fit.history": "resume.history",
    "fit.schedule": "stream.schedule",
    "hf": "causal_lm",
    "read.csv_rows": "read.delimited",
    "store.schedule": "stream.schedule",
    "stream.cursor": "stream.preloader",
    "text.fastai1": "text.fastai1_spec",
    "text.fastai2": "text.fastai2_spec",
    "text.huggingface": "text.huggingface_spec",
    "text.recipe": "text.spec",
}
OLD_PACKAGES = {"fit"}
# The classes and functions of those modules that have another name now.
RENAMED = {
    "MeetLoaders": "PatchLearner",
    "Recipe": "TokenizerSpec",
    "NoRecipe": "NoSpec",
    "OwnRecipe": "CustomSpec",
    **{f"{kind}Recipe": f"{kind}Spec" for kind in ("Fastai1", "HuggingFace", "SentencePiece", "Spacy", "Split")},
    "WholeBatchLoader": "BatchLoader",
}


class MovedModules:
    "A finder and a loader for `sys.meta_path`. An old module looks each name up in the new one."

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "fastai_lmfast" or not (module in MOVED or module in OLD_PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=module in OLD_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new_name := MOVED.get(module.__name__.partition(".")[2]):
            new = import_module(f"fastai_lmfast.{new_name}")
            vars(module)["__getattr__"] = lambda name: getattr(new, RENAMED.get(name) or name)

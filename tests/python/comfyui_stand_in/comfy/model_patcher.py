"""Clones share a model, which holds the patches of the one that was loaded last."""

import copy
import operator


class ModelPatcher:
    def __init__(self, model):
        self.model, self.originals = model, {}
        self.model_options, self.patches, self.wrappers = {"transformer_options": {}}, {}, ()

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.patches = copy.deepcopy(self.model_options), dict(self.patches)
        return clone

    def add_wrapper_with_key(self, kind, _key, wrapper):
        assert kind == "outer_sample"
        self.wrappers += (wrapper,)

    def add_object_patch(self, path, value):
        self.originals.setdefault(path, self.get_model_object(path))
        self.patches[path] = value

    def get_model_object(self, path):
        return (self.originals | self.patches).get(path) or operator.attrgetter(path)(self.model)

    def load(self):
        for path, value in (self.originals | self.patches).items():
            owner, _, name = path.rpartition(".")
            setattr(self.model.get_submodule(owner), name, value)
        return self.model

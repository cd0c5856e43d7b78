"""The suite composes thousands of configs from a few files. These shortcuts spare work that changes no result.

Both parsers depend on nothing but the text, which is what their results are kept by. Tests in other processes go
without the shortcuts.
"""

import functools
import io
import pickle

import omegaconf
from hydra._internal import defaults_list
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf


def remember_what_is_parsed(patch):
    load, loaded = OmegaConf.load, {}

    def load_once(file):
        if not isinstance(file, io.TextIOBase):
            return load(file)
        text = file.read()
        if text not in loaded:
            file.seek(0)  # the file itself is parsed, so that an error names it
            loaded[text] = pickle.dumps(load(file))
        return pickle.loads(loaded[text])

    patch.setattr(OmegaConf, "load", staticmethod(load_once))
    # Hydra copies its whole store twice for each config, though it only ever hands out copies of what is in it.
    patch.setattr(ConfigStore, "__deepcopy__", lambda store, memo: store, raising=False)
    make_map = defaults_list._create_interpolation_map

    def map_if_needed(overrides, defaults, self_added):  # Hydra reads it only to resolve an interpolated default
        return make_map(overrides, defaults, self_added) if any(each.is_interpolation() for each in defaults) else None

    patch.setattr(defaults_list, "_create_interpolation_map", map_if_needed)
    parse = functools.cache(omegaconf.grammar_parser.parse)
    for module in (omegaconf.base, omegaconf._utils):
        patch.setattr(module, "parse", parse)

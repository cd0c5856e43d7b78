"""The suite composes thousands of configs from a few files, and parsing them anew takes a fifth of a tiny run.

Both parsers depend on nothing but the text, which is what their results are kept by.
"""

import functools
import io
import pickle

import omegaconf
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
    parse = functools.cache(omegaconf.grammar_parser.parse)
    for module in (omegaconf.base, omegaconf._utils):
        patch.setattr(module, "parse", parse)

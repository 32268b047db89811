"""verl's configuration, and its queue on a dict, for tests that start no Ray."""

import copy
import functools

import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

from rollfit.training.plugin.findings import flattened
from tests.peers.verl import test_refusals

_documented = functools.cache(test_refusals.config)


def config(overrides):
    """The manual's job with other values. Hydra would take ten times as long."""
    composed = copy.deepcopy(_documented())
    given = OmegaConf.to_container(OmegaConf.from_dotlist(overrides.split()))
    for name, value in flattened(given).items():
        OmegaConf.update(composed, name, value, force_add=True)
    return composed


class Queue:
    def __init__(self, monkeypatch):
        self.rows, self._tags = {}, {}
        monkeypatch.setattr(tq, "kv_batch_get", self.get)
        monkeypatch.setattr(tq, "kv_batch_put", self.put)

    def batch(self, rows):
        """Queue these rows, by their keys. One whose key starts with `pad` is verl's padding."""
        for key, row in rows.items():
            self.rows[key] = dict(row)
            length = len(row["response_mask"])
            self._tags[key] = {"is_padding": key.startswith("pad"), "seq_len": length}
        return self._meta(list(rows))

    def get(self, keys, partition_id, select_fields=None):
        columns = {}
        for name, first in self.rows[keys[0]].items():
            if select_fields is not None and name not in select_fields:
                continue
            column = [self.rows[key][name] for key in keys]
            if isinstance(first, torch.Tensor):
                columns[name] = torch.nested.as_nested_tensor(column, layout=torch.jagged)
            else:
                columns[name] = NonTensorStack(*column)
        return TensorDict(columns, len(keys))

    def put(self, keys, partition_id, fields, tags=()):
        for index, key in enumerate(keys):
            self.rows.setdefault(key, {}).update({name: of[index] for name, of in fields.items()})
        self._tags.update(zip(keys, tags, strict=False))
        return self._meta(keys)

    def _meta(self, keys):
        return tq.KVBatchMeta(keys, [self._tags[key] for key in keys], "train")

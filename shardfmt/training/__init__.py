"""Modules, optimizers, DTensors and process groups, turned into named shards: save, load and async_save."""

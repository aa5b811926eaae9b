"""Runs a test's body in fresh processes that have enabled the device."""

import importlib

import pytest

from ranks import PLUGIN_CONFIGS, run_ranks

SIMULATED = [name for name in PLUGIN_CONFIGS if name != "cpu"]


def plugin_env(plugin, **variables):
    return {"ANYNPU_CONFIG": PLUGIN_CONFIGS[plugin], **variables}


def _call_body(rank, size, module, name, plugin):
    getattr(importlib.import_module(module), name).body(plugin)


def on_device(plugins=tuple(PLUGIN_CONFIGS), ranks=None, **variables):
    """Makes body(plugin) a test under each plugin. With `ranks`, there is a process group."""

    def decorate(body):
        @pytest.mark.parametrize("plugin", plugins)
        def test(plugin):
            run_ranks(
                _call_body,
                ranks or 1,
                body.__module__,
                body.__name__,
                plugin,
                env=plugin_env(plugin, **variables),
                backend="anynpu" if ranks else None,
                device=True,
            )

        test.body = body
        return test

    return decorate

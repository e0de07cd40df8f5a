"""What can be read off a model without running it, through whatever wraps it."""

from typing import Any

from torch.nn import Module

WRAPPERS = "torch.", "deepspeed.", "lightning.", "pytorch_lightning.", "lightning_fabric."


def unwrapped(model: Module) -> Module:
    """DDP, FSDP, torch.compile and the like each hold the model as their only child."""
    while type(model).forward.__module__.startswith(WRAPPERS):
        children = list(model.children())
        if len(children) != 1:
            break
        model = children[0]
    return model


def core_of(model: Module) -> Module:
    """The outermost module that has a config of transformers, or else the model."""
    return next((each for each in model.modules() if config_of(each)), model)


def config_of(module: Module) -> Any:
    config = vars(module).get("config")  # not `getattr`, which wrappers hand on to their model
    return config if hasattr(config, "model_type") else None


def text_config_of(core: Module) -> Any:
    config = config_of(core)
    return getattr(config, "text_config", None) or config


def kind_of(core: Module) -> str:
    return getattr(config_of(core), "model_type", "") or type(core).__name__


def attention_of(core: Module) -> str:
    return str(getattr(text_config_of(core), "_attn_implementation", ""))


def is_vouched_for(model: Module) -> bool:
    return any(getattr(each, "isolates_documents", False) is True for each in model.modules())


def author_of(core: Module) -> type[Any]:
    """The class that wrote its `forward`."""
    return next(each for each in type(core).__mro__ if "forward" in vars(each))

"""A PEFT LoRA adapter's files and settings. loader/lora.py merges it into its base's weights."""

import json
import math
import re
from typing import Any

from batchgen.errors import Refusal
from batchgen.model.loader.files import ADAPTER_FILES, open_tensors
from batchgen.model.repository import Repository, read_object

ADAPTER_CONFIG = "adapter_config.json"
BASE_KEYS = ("base_model_name_or_path", "revision")
# Each key that decides the weights, with its types and PEFT's default.
OPTIONS: dict[str, tuple[Any, Any]] = {
    "base_model_name_or_path": (str, None),
    "revision": (str, None),
    "peft_type": (str, None),
    "task_type": (str, "CAUSAL_LM"),
    "r": (int, 8),
    "lora_alpha": (int | float, 8),
    "rank_pattern": (dict, {}),
    "alpha_pattern": (dict, {}),
    "use_rslora": (bool, False),
    "use_dora": (bool, False),
    "lora_bias": (bool, False),
    "init_lora_weights": (bool | str, True),
    "target_modules": (str | list, None),
    "exclude_modules": (str | list, []),
    "layers_to_transform": (int | list, []),
    "modules_to_save": (list, []),
    "ensure_weight_tying": (bool, False),
    "trainable_token_indices": (list | dict, None),
}
# Keys that matter only in training, or whose effect the stored tensors and the model's classes
# show. Any other key must be off, so an option that PEFT adds later is refused too.
HARMLESS = {
    *("auto_mapping", "bias", "fan_in_fan_out", "inference_mode"),
    *("layers_pattern", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    "runtime_config",
}
# The other initialisations, such as PiSSA, subtract the first adapter from the base's weights.
PLAIN_INITS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}


class Adapter:
    """Refuses an adapter that can't be merged, before its base is opened."""

    def __init__(self, repository: Repository) -> None:
        self.name = repository.name
        self._stated = stated = read_object(repository.folder / ADAPTER_CONFIG)
        self.options: dict[str, Any] = {}
        for key, (kind, default) in OPTIONS.items():
            if (value := stated.get(key)) is not None and not isinstance(value, kind):
                raise self.unusable(f"its {key} can't be {json.dumps(value)}")
            self.options[key] = default if value is None else value
        self._check_options()
        if (file := next(filter(repository.has, ADAPTER_FILES), None)) is None:
            raise self.unusable(f"it has no {ADAPTER_FILES[0]}")
        self.file = repository.folder / file
        self.shapes = {key: tuple(t.shape) for key, t in open_tensors(self.file).items()}
        if not self.shapes:
            raise self.unusable(f"{file} holds no tensors")

    def _check_options(self) -> None:
        options = self.options
        if options["peft_type"] != "LORA":
            raise self.unusable(f"its peft_type is {options['peft_type']}, not LORA")
        if options["task_type"] != "CAUSAL_LM":
            raise self.unusable(f"its task_type is {options['task_type']}, not CAUSAL_LM")
        if str(init := options["init_lora_weights"]).lower() not in PLAIN_INITS:
            raise self.unusable(f"init_lora_weights={init} changed the base's weights in training")
        for key, value in self._stated.items():
            if value and key not in OPTIONS and key not in HARMLESS:
                raise self.unusable(f"it sets {key}")
        numbers = (*options["rank_pattern"].values(), *options["alpha_pattern"].values())
        if not all(isinstance(number, int | float) for number in numbers):
            raise self.unusable("its rank_pattern and alpha_pattern must hold numbers")
        patterns = [*options["rank_pattern"], *options["alpha_pattern"]]
        patterns += [options[key] for key in ("target_modules", "exclude_modules")]
        for pattern in patterns:
            try:
                re.compile(pattern if isinstance(pattern, str) else "")
            except re.error as error:
                raise self.unusable(f"{pattern} is not a regular expression: {error}") from error

    @property
    def identity(self) -> str:
        """The settings that decide the weights, but not where the base is, since that may move."""
        return json.dumps({key: v for key, v in self.options.items() if key not in BASE_KEYS})

    def targets(self, module: str) -> bool:
        """Whether the settings give this module a LoRA. Without a list, the tensors decide."""
        options, wanted = self.options, self.options["target_modules"]
        if self.saves(module) or _selects(options["exclude_modules"], module):
            return False
        if wanted in (None, "all-linear"):
            return True
        layers, layer = options["layers_to_transform"], re.search(r"\.(\d+)\.", module)
        if layers == [] or module in wanted or isinstance(wanted, str):
            return _selects(wanted, module)
        layers = layers if isinstance(layers, list) else [layers]
        return _selects(wanted, module) and layer is not None and int(layer[1]) in layers

    def saves(self, module: str) -> bool:
        """Whether the module was trained whole, in a copy that is tied to no other."""
        return any(f"{saved}." in f"{module}." for saved in self.options["modules_to_save"])

    def rank(self, module: str) -> int:
        return self._for_module("r", "rank_pattern", module)

    def scaling(self, module: str) -> float:
        rank, alpha = self.rank(module), self._for_module("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.options["use_rslora"] else rank)

    def _for_module(self, key: str, patterns: str, module: str) -> Any:
        listed = self.options[patterns].items()
        matches = (v for pattern, v in listed if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matches, self.options[key])

    def unusable(self, reason: str) -> Refusal:
        return Refusal(
            f"batchgen can't merge the adapter {self.name}: {reason}. If PEFT can, save the result "
            "of its merge_and_unload() in a new folder, and use that."
        )


def _selects(wanted: str | list[str], module: str) -> bool:
    """PEFT takes a string as a regular expression, and a list as the ends of modules' names."""
    if isinstance(wanted, str):
        return re.fullmatch(wanted, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in wanted)

"""The settings of a server. The same pydantic models back the flags, a Serve config's `args` and the Python API."""

import errno
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator

from tandem.cluster.config import fields
from tandem.cluster.config.fields import Aliases, Count, DraftLength, PathText, Text, choice, field_name, list_of
from tandem.cluster.config.request_defaults import RequestDefaults
from tandem.cluster.config.rope_settings import RopeSettings
from tandem.cluster.config.route_settings import RouteSettings
from tandem.cluster.config.serving import ServingSettings
from tandem.cluster.config.sizes import parse_byte_list, parse_bytes, parse_count, parse_mib, split_list
from tandem.cluster.errors import ConfigError
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_text
from tandem.workers.kv_cache.disk import open_folder

_SAVE_SECONDS = 30


class Config(RopeSettings, RouteSettings, ServingSettings, RequestDefaults):
    """The settings that every way of starting a server shares."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True)

    model: Annotated[PathText, Aliases("-m", "-hf", "--hf-repo")] = Field(
        description="a GGUF file, a safetensors folder, a Hugging Face repo[:quant], or a local Ollama model's name"
    )
    model_draft: Annotated[PathText | None, Aliases("-md", "-hfd", "--speculative-model")] = Field(
        None, description="a DFlash, DFlash2, DSpark or EAGLE-3 drafter, or a small model with the same vocabulary"
    )
    spec_type: fields.SpecType | None = Field(
        None, description=f"{', '.join(fields.DRAFTERS)} (default: what the draft file is, else none)"
    )
    spec_draft_n_max: Annotated[DraftLength | None, Aliases("--draft-max", "--num-speculative-tokens")] = Field(
        None, description="maximum draft tokens per step (default: 3 to 7, by the kind of drafter)"
    )
    spec_draft_n_min: Annotated[DraftLength, Aliases("--draft-min")] = Field(
        0, description="minimum draft tokens per step; set it to the maximum to fix the length (default: 0)"
    )
    spec_lookup_n_max: DraftLength | None = Field(
        None, description="maximum tokens of a draft that is copied from the context, beside any drafter (default: 32)"
    )
    spec_draft_window: Annotated[int, Field(ge=0, lt=2**30), BeforeValidator(parse_count)] | None = Field(
        None,
        description="the drafter's attention window; 0 is all (default: 2048 for EAGLE-3, else as trained)",
    )
    spec_synth_len: Annotated[float, Field(ge=1)] | None = Field(
        None, description="benchmarks only: accept drafts by chance, for this mean length; the output is wrong"
    )
    mmproj: Annotated[PathText | None, Aliases("-mm")] = Field(
        None, description="the vision projector's GGUF (default: the tower in the model's folder, repo or Ollama files)"
    )
    no_mmproj: Annotated[bool, Aliases("--no-mmproj-auto", "--language-model-only")] = Field(
        False, description="serve only text, and save the vision tower's memory"
    )
    image_min_tokens: Count | None = Field(None, description="smaller images are scaled up to this (default: 64)")
    image_max_tokens: Count | None = Field(
        None, description="the most tokens of one image (default: 4096 for Qwen, 280 for Gemma)"
    )
    max_images: Annotated[int, Field(ge=0, le=4096)] = Field(256, description="images in one request (default: 256)")
    media_allow_urls: bool = Field(False, description="fetch the images that requests name by public http(s) URLs")
    media_allow_private_urls: bool = Field(False, description="fetch them from private and loopback addresses too")
    quantization: Annotated[str | None, Aliases("-q")] = Field(
        None, description="refuse a model that is not stored in this scheme, such as awq; nothing is quantised at load"
    )
    device: Annotated[Annotated[tuple[str, ...], list_of(fields.parse_device)] | None, Aliases("-dev")] = Field(
        None, description="cuda:0,cuda:1 or cpu:0,cpu:1; cuda:0@HOST on another node (default: every GPU, else the CPU)"
    )
    device_memory: Annotated[tuple[int, ...], BeforeValidator(parse_byte_list)] | None = Field(
        None, description="the memory limit of each device, drafter included: 15.5GiB, or a list"
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None, description="the memory limit of each GPU, as a fraction of its size; --device-memory overrides it"
    )
    split_mode: Annotated[fields.SplitMode, Aliases("-sm")] = Field("auto", description="auto, none, tensor or layer")
    tensor_parallel_size: Annotated[Count | None, Aliases("-tp")] = Field(
        None, description="devices in each tier (pipeline stage)"
    )
    pipeline_parallel_size: Annotated[Count | None, Aliases("-pp")] = Field(
        None, description="tiers; the first -pp times -tp devices are used (default: as many as the devices make)"
    )
    tensor_split: Annotated[Annotated[tuple[fields.Share, ...], BeforeValidator(split_list)] | None, Aliases("-ts")] = (
        Field(None, description="each device's proportion, as in 3,2 (default: by free memory)")
    )
    dense_weights: fields.DenseWeights = Field(
        "auto", description="a MoE model's non-expert weights in a tier: split, replicated, or auto for the faster"
    )
    cpu_moe: Annotated[bool, Aliases("-cmoe")] = Field(False, description="keep all experts in host RAM")
    n_cpu_moe: Annotated[fields.Amount, Aliases("-ncmoe")] = Field(
        0, description="keep the experts of the first N layers in host RAM"
    )
    override_tensor: Annotated[fields.TensorOverrides, Aliases("-ot")] = Field(
        (), description="REGEX=CPU,...: keep the experts whose tensors match in host RAM"
    )
    moe_cache_mib: fields.MiB | None = Field(
        None, description="MiB of GPU memory, over all GPUs, that cache host experts (default: what is spare)"
    )
    fit: Annotated[bool, Aliases("-fit")] = Field(
        True, description="on (default) moves experts to host RAM if the model does not fit; off refuses it"
    )
    fit_target: Annotated[Annotated[tuple[fields.MiB, ...], BeforeValidator(split_list)] | None, Aliases("-fitt")] = (
        Field(None, description="MiB to leave free on each GPU (default: the cache of host experts leaves 1024)")
    )
    fit_ctx: Annotated[Count | None, Aliases("-fitc")] = Field(
        None, description="without -c, move experts if the KV cache would hold fewer tokens (default: 4096)"
    )
    n_gpu_layers: Annotated[fields.GpuLayers, Aliases("-ngl", "--gpu-layers")] = Field(
        None, description="0 runs on the CPU; fewer than the model's layers allows experts in host RAM (default: all)"
    )
    replicas: Annotated[int, Field(ge=1, le=64), Aliases("-dp", "--data-parallel-size")] = Field(
        1, description="copies of the model behind one address, each on its own part of the devices (default: 1)"
    )
    device_draft: Annotated[Annotated[str, BeforeValidator(fields.parse_device)] | None, Aliases("-devd")] = Field(
        None, description="the drafter's device (default: the one with the most memory free)"
    )
    split_mode_draft: Annotated[Literal["auto", "none", "layer"], choice("auto", "none", "layer")] = Field(
        "auto", description="none keeps the drafter whole; layer spreads it; auto does so if no one device has room"
    )
    draft_inline: bool = Field(False, description="run the drafter inside the leading shard, not in its own process")
    shared_head: Annotated[Literal["auto", "mirror", "copy"], choice("auto", "mirror", "copy")] = Field(
        "auto", description="how a drafter gets the target's embedding and head: mirror, copy, or auto to save memory"
    )
    ctx_size: Annotated[Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(parse_count)] | None, Aliases("-c")] = (
        Field(None, description="KV cache tokens for all sequences (default or 0: all that fit; fewer on CPU)")
    )
    max_model_len: Count | None = Field(
        None, description="the longest sequence (default: the lesser of the KV cache and the model's limit)"
    )
    parallel: Annotated[Count | None, Aliases("-np", "--max-num-seqs")] = Field(
        None, description="sequences at a time (default: 4; on GPUs of 32 GiB or more, up to 32 if the context allows)"
    )
    ubatch_size: Annotated[Count | None, Aliases("-ub", "--max-num-batched-tokens")] = Field(
        None, description="prompt tokens per step (default: 8192 on GPUs of 64 GiB or more, else 2048; 256 on CPU)"
    )
    prefill_precision: Annotated[Literal["int8", "f16"], choice("int8", "f16", fp16="f16")] = Field(
        "int8", description="the matmul operands of a GPU's long prefill: int8, or the slower f16 (default: int8)"
    )
    all_reduce_precision: Annotated[Literal["bf16", "f32"], choice("bf16", "f32", fp32="f32")] | None = Field(
        None, description="the type in which a tensor split sends its sums (default: bf16 on GPUs, f32 on CPU)"
    )
    decode_share: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.2, description="the share of the time that running streams get during a long prefill (default: 0.2)"
    )
    cache_type_k: Annotated[fields.CacheType | None, Aliases("-ctk", "--kv-cache-dtype")] = Field(
        None, description="f16 (default), q8_0, q4_0, or f32 on CPU; keys and values have one type"
    )
    cache_type_v: Annotated[fields.CacheType | None, Aliases("-ctv")] = Field(None, description="as --cache-type-k")
    no_cache_prompt: Annotated[bool, Aliases("--no-enable-prefix-caching")] = Field(
        False, description="turn off prefix caching"
    )
    ctx_checkpoints: Annotated[int, Field(ge=0, le=1024)] | None = Field(
        None,
        description="snapshots of recurrent or sliding-window state that the prefix cache keeps, in host memory "
        "(default: as many as fit 8 GiB, or half of the free host memory if that is less)",
    )
    cache_ram: Annotated[Annotated[int, Field(lt=2**40), BeforeValidator(parse_mib)] | None, Aliases("-cram")] = Field(
        None,
        description="MiB of host memory for prefixes that the KV cache evicts; 0 is none, -1 half of what is free "
        "(default: up to 8192)",
    )
    cache_disk: fields.AbsolutePath | None = Field(
        None, description="a folder in which evicted prefixes are kept too, and live ones are saved at shutdown"
    )
    cache_disk_size: Annotated[int, BeforeValidator(parse_bytes)] | None = Field(
        None, description="the most that --cache-disk may hold, as in 100GiB (default: 32GiB)"
    )
    enforce_eager: bool = Field(False, description="capture no CUDA graphs: a quicker start, but slower decoding")
    threads: Annotated[Count | None, Aliases("-t")] = Field(
        None, description="CPU threads, divided among the shards (default: one per core)"
    )
    max_queue: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(parse_count)] = Field(
        1024, description="sequences that may wait beyond --parallel; further requests get 429 (default: 1024)"
    )
    drain_timeout: Annotated[float, Field(ge=0, le=86400)] = Field(
        25, description="seconds that requests get to finish after SIGTERM or a redeploy (default: 25)"
    )
    hang_timeout: Annotated[float, Field(ge=2, le=86400)] = Field(
        6, description="seconds without a sign of work after which an actor is restarted (default: 6)"
    )
    alias: Annotated[Text | None, Aliases("-a", "--served-model-name")] = Field(
        None, description="the model's name in the API"
    )
    chat_template: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="a built-in template's name, such as chatml, or Jinja text, to use in place of the model's"
    )
    chat_template_file: PathText | None = Field(None, description="a Jinja template to use in place of the model's")
    generation_config: Annotated[str, BeforeValidator(fields.parse_generation_config)] = Field(
        "auto",
        description="sampling defaults: auto for the model's own, none, or a generation_config.json's folder",
    )
    sampling_style: Annotated[str, choice("openai", "vllm", "llama.cpp", "ds4")] = Field(
        "openai", description="sample as openai, vllm, llama.cpp or ds4 does (default: the named program, or openai)"
    )
    prefill_assistant: bool = Field(
        False, description="continue a chat's last message if it is the assistant's (default: on under llama-server)"
    )
    api_key_file: PathText | None = Field(None, description="a file holding the key that clients must send")
    cors_origins: Annotated[fields.Origins, Aliases("--allowed-origins")] = Field(
        (), description="the web pages that may call the API: origins with commas, localhost, or * (default: none)"
    )

    @classmethod
    def parse(cls, settings: Mapping[str, Any], spell: Callable[[str], str] = str) -> Self:
        """Validate settings, or raise a one-line ConfigError. `spell` turns a field's name into what the user typed."""
        try:
            return cls.model_validate(dict(settings))
        except ValidationError as error:
            raise ConfigError("; ".join(_explain(problem, spell) for problem in error.errors())) from None

    @classmethod
    def aliases(cls, name: str) -> tuple[str, ...]:
        marks = cls.model_fields[name].metadata
        return next((mark.flags for mark in marks if isinstance(mark, Aliases)), ())

    @property
    def model_name(self) -> str:
        """The model's name in the API: the alias, the repository as typed, or the last part of the path."""
        is_path = self.model.startswith(("/", ".")) or os.path.exists(self.model)
        return self.alias or (os.path.basename(os.path.abspath(self.model)) if is_path else self.model)

    @property
    def wants_images(self) -> bool:
        return not self.no_mmproj and self.max_images > 0

    @property
    def finds_mmproj(self) -> bool:
        """Whether the vision tower is to come with the model."""
        return self.wants_images and not self.mmproj

    @property
    def requires_mmproj(self) -> bool:
        """Whether the model is to be refused if `mmproj` cannot be used."""
        return bool(self.mmproj)

    @property
    def tier_width(self) -> int | None:
        """The number of devices in each tier (pipeline stage), or None if the planner chooses."""
        return self.tensor_parallel_size or (1 if self.pipeline_parallel_size else None)

    @property
    def cache_type(self) -> fields.CacheName:
        return self.cache_type_k or self.cache_type_v or "f16"

    @property
    def save_seconds(self) -> float:
        """How long a shutdown may spend on saving the prefix cache."""
        return _SAVE_SECONDS if self.cache_disk else 0

    def devices_of(self, replica: int, replicas: int) -> tuple[str, ...] | None:
        """Return a replica's devices. The named devices are divided into equal, consecutive groups."""
        if replicas > 1 and self.device_draft:
            raise ConfigError("--device-draft names one device, which several replicas cannot share; drop it")
        if not self.device:
            return None
        size, rest = divmod(len(self.device), replicas)
        if rest:
            raise ConfigError(f"--device names {len(self.device)}, which {replicas} replicas cannot divide equally")
        own = self.device[replica * size : (replica + 1) * size]
        if shared := [name for name in own if name.startswith("cuda") and own.count(name) < self.device.count(name)]:
            raise ConfigError(f"--device gives {shared[0]} to more than one replica")
        return own

    def check_cache_disk(self) -> None:
        """Create the prefix cache's folder, or raise ConfigError. A full disk is no error, because it may not last."""
        try:
            if self.cache_disk:
                open_folder(self.cache_disk)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ConfigError(f"--cache-disk: cannot use {error.filename}: {error.strerror}") from None

    def read_api_key(self) -> str | None:
        if not self.api_key_file:
            return None
        try:
            text = read_text(Path(self.api_key_file), downloaded=False)
        except CheckpointError as error:
            raise ConfigError(f"the API key file {error}") from None
        keys = list(filter(None, map(str.strip, text.split("\n"))))
        if len(keys) > 1:  # llama.cpp's key files may have comments.
            keys = [key for key in keys if not key.startswith("#")]
        if len(keys) != 1 or not keys[0].isprintable():
            raise ConfigError(f"the API key file {self.api_key_file} must hold one key on one line, in UTF-8")
        return keys[0]

    def _may_bring_drafter(self) -> bool:
        if self.spec_type in (None, "none", "ngram"):
            return False
        from tandem.workers.sources.locate import may_bring_drafter  # It is slow to import.

        return may_bring_drafter(self.model, self.spec_type)

    @model_validator(mode="before")
    @classmethod
    def _accept_aliases(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        names = {
            field_name(flag[2:]): name for name in cls.model_fields for flag in cls.aliases(name) if flag[:2] == "--"
        }
        renamed: dict[str, Any] = {}
        for key, value in settings.items():
            name = names.get(field_name(key), field_name(key))
            if renamed.setdefault(name, value) != value:
                raise ValueError(f"{name} is given twice, once as {key}")
        if str(renamed.get("n_gpu_layers")) == "0" and not renamed.get("device"):
            renamed["device"] = "cpu:0"
        return renamed

    @model_validator(mode="after")
    def _check_drafter(self) -> Self:
        if self.has_several_models:  # Each model's settings are checked once its own have been added.
            return self
        has_file = self.model_draft or self._may_bring_drafter()
        if self.spec_type not in (None, *fields.FILELESS_DRAFTERS) and not has_file:
            raise ValueError(f"--spec-type {self.spec_type} needs --model-draft")
        if self.spec_type in ("none", "ngram") and self.model_draft:
            raise ValueError(f"--spec-type {self.spec_type} does not use --model-draft; drop one of them")
        if (self.device_draft or self.draft_inline) and not has_file:
            raise ValueError("--device-draft and --draft-inline need --model-draft")
        if not self.model_draft and self.spec_type in (None, "none"):
            if self.spec_draft_n_max or self.spec_draft_n_min or self.spec_lookup_n_max or self.spec_synth_len:
                raise ValueError("a draft length needs a drafter: add --model-draft or --spec-type ngram")
        elif self.spec_draft_n_max == 0:
            raise ValueError("--spec-draft-n-max must be at least 1; to draft nothing, leave the drafter out")
        if self.spec_draft_n_max and self.spec_draft_n_min > self.spec_draft_n_max:
            raise ValueError(f"--spec-draft-n-min is above --spec-draft-n-max ({self.spec_draft_n_max})")
        return self

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if self.repeat_penalty and self.repetition_penalty:
            raise ValueError("give --repeat-penalty or --repetition-penalty, not both")
        if self.chat_template and self.chat_template_file:
            raise ValueError("give --chat-template or --chat-template-file, not both")
        if self.image_max_tokens and (self.image_min_tokens or 0) > self.image_max_tokens:
            raise ValueError("--image-min-tokens is above --image-max-tokens")
        if self.cache_disk_size and not self.cache_disk:
            raise ValueError("--cache-disk-size needs --cache-disk")
        return self

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        if len({name.partition(":")[0] for name in self.device or ()}) > 1:
            raise ValueError("--device cannot mix GPUs and CPU workers")
        for replica in range(self.replicas):
            self.devices_of(replica, self.replicas)
        if self.cache_type_k and self.cache_type_v and self.cache_type_k != self.cache_type_v:
            raise ValueError("--cache-type-k and --cache-type-v must be the same")
        return self


class AppConfig(Config):
    """The `args` of a Serve config. Ray's API shows them to anyone who can read it, so they never hold the key."""

    listen: Annotated[tuple[str, int], BeforeValidator(fields.parse_endpoint)] | None = Field(
        None, description="host:port on which the replica itself listens, so that streams bypass Serve's proxy"
    )
    working_folder: PathText | None = Field(None, description="where the relative paths of models_preset start")

    @model_validator(mode="before")
    @classmethod
    def _refuse_server_settings(cls, settings: Any) -> Any:
        names = set(map(field_name, settings)) if isinstance(settings, Mapping) else set()
        if "api_key" in names:
            raise ValueError(
                "api_key: Ray's API shows args to its readers; put the key in a file and give api_key_file"
            )
        if names & {"host", "port"}:
            raise ValueError("host and port belong to http_options, not to args")
        return settings


class ServerConfig(Config):
    """The settings of `tandem serve`, which also chooses the address and the Ray cluster."""

    host: fields.Host = Field("127.0.0.1", min_length=1, description="the address to listen on (default: 127.0.0.1)")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on (default: 8000)")
    api_key: SecretStr | None = Field(None, description="the key that clients must send; also TANDEM_API_KEY")
    address: Text | None = Field(None, description="join this Ray cluster (host:port, or auto) instead of starting one")
    dashboard_port: int | None = Field(None, ge=1, le=65535, description="start Ray's dashboard on this loopback port")

    @model_validator(mode="after")
    def _check_dashboard(self) -> Self:
        if self.dashboard_port and self.address:
            raise ValueError("--dashboard-port is for a cluster that Tandem starts; the one at --address has its own")
        if self.dashboard_port == self.port:
            raise ValueError("--dashboard-port and --port must differ")
        return self

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.api_key is not None and self.api_key_file:
            raise ValueError("give --api-key or --api-key-file, not both")
        if self.api_key is not None and not self.api_key.get_secret_value().strip():
            raise ValueError("--api-key is empty")
        if self.api_key is not None and not self.api_key.get_secret_value().strip().isprintable():
            raise ValueError("--api-key must be one line of UTF-8 text")
        return self


def _explain(problem: Mapping[str, Any], spell: Callable[[str], str]) -> str:
    plain = {"missing": "it is required", "extra_forbidden": "no such setting"}
    message = plain.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").replace("Input ", "it ")
    return f"{spell(str(problem['loc'][0]))}: {message}" if problem["loc"] else message

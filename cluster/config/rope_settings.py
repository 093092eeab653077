"""The settings that change a model's RoPE, in llama.cpp's spelling and in vLLM's."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tandem.cluster.config.sizes import parse_count, split_list
from tandem.placement.schema.plan import RopeOverrides

_Factor = Annotated[float, Field(ge=1e-6, le=1e6)]
_Base = Annotated[float, Field(gt=1, lt=3e38)]
_Length = Annotated[int, Field(ge=1, lt=2**31)]
_KINDS: dict[str, Literal["none", "linear", "yarn"]] = {"none": "none", "linear": "linear", "yarn": "yarn"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _RopeParameters(_Strict):
    """This is transformers' `rope_parameters`, which used to be `rope_scaling`."""

    rope_type: Literal["default", "linear", "yarn"] | None = Field(
        default=None, validation_alias=AliasChoices("rope_type", "type")
    )
    factor: _Factor | None = None
    rope_theta: _Base | None = None
    original_max_position_embeddings: _Length | None = None
    attention_factor: _Factor | None = None
    attn_factor: _Factor | None = None  # Only vLLM has this one.
    beta_fast: _Factor | None = None
    beta_slow: _Factor | None = None
    truncate: bool | None = None
    # Model cards repeat these. They must be the model's own.
    partial_rotary_factor: _Factor | None = None
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _drop_repeated_type(cls, given: Any) -> Any:
        both = isinstance(given, dict) and "type" in given and given["type"] == given.get("rope_type")
        return {key: value for key, value in given.items() if key != "type"} if both else given

    @model_validator(mode="after")
    def _check_factor(self) -> Self:
        if (self.rope_type in ("linear", "yarn")) != bool(self.factor):
            raise ValueError("a rope_type of linear or yarn and a factor go together")
        return self


class _Overrides(_Strict):
    rope_parameters: _RopeParameters | None = Field(
        default=None, validation_alias=AliasChoices("rope_parameters", "rope_scaling")
    )
    rope_theta: _Base | None = None
    max_position_embeddings: _Length | None = None


def _json_object(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}); put it in single quotes, with straight double ones inside"
        ) from None


def _scaling(value: Any) -> Any:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        if value.strip().lower() not in _KINDS:
            raise ValueError(f"{value!r:.40} is unknown; choose from {', '.join(_KINDS)}, or give vLLM's JSON")
        return value.strip().lower()
    return _json_object(value)


def _context_override(value: Any) -> str:
    (only, *others) = split_list(value)
    if others or not re.fullmatch(r"[\w-]+\.context_length=int:[1-9]\d{0,8}", str(only).strip()):
        raise ValueError("only FAMILY.context_length=int:N is supported; change other keys with gguf-new-metadata")
    return str(only).strip()


class RopeSettings(BaseModel):
    """As in llama.cpp, 0 or -1 leaves a setting to the model."""

    rope_scaling: Annotated[str | dict[str, Any], BeforeValidator(_scaling)] | None = Field(
        None, description="none, linear or yarn, or vLLM's JSON (default: the model's own)"
    )
    rope_scale: _Factor | None = Field(None, description="the factor by which RoPE scaling lengthens the context")
    rope_freq_scale: Annotated[float, Field(ge=0, le=1e6)] | None = Field(None, description="1 / --rope-scale")
    rope_freq_base: Annotated[float, Field(ge=0, lt=3e38)] | None = Field(None, description="RoPE's base, or theta")
    yarn_orig_ctx: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(parse_count)] | None = Field(
        None, description="the context that the model was trained for (default: the model's own)"
    )
    yarn_ext_factor: Annotated[float, Field(ge=-1, le=1)] | None = Field(None, description="1, or 0 for linear scaling")
    yarn_attn_factor: Annotated[float, Field(ge=-1, le=1e6)] | None = Field(
        None, description="a factor on YaRN's own scaling of queries and keys (default: 1)"
    )
    yarn_beta_fast: Annotated[float, Field(ge=-1, le=1e6)] | None = Field(None, description="(default: 32)")
    yarn_beta_slow: Annotated[float, Field(ge=-1, le=1e6)] | None = Field(None, description="(default: 1)")
    hf_overrides: Annotated[dict[str, Any], BeforeValidator(_json_object)] | None = Field(
        None, description="config.json's rope_parameters, rope_scaling, rope_theta or max_position_embeddings, as JSON"
    )
    override_kv: Annotated[str, BeforeValidator(_context_override)] | None = Field(
        None, description="the model's context length, as in qwen3.context_length=int:131072"
    )

    @property
    def rope_overrides(self) -> RopeOverrides | None:
        theirs, ours = self._in_vllms_spelling(), self._in_llama_cpps_spelling()
        if theirs.get("replaces_scaling") and ours.keys() - {"context_length", "family", "freq_base"}:
            raise ValueError("give the RoPE settings as JSON or as llama.cpp's flags, not both")
        return RopeOverrides(**theirs | ours) if theirs or ours else None

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        _ = self.rope_overrides
        return self

    def _in_llama_cpps_spelling(self) -> dict[str, Any]:
        inverse = 1 / max(self.rope_freq_scale, 1e-6) if self.rope_freq_scale else None
        if inverse and self.rope_scale and abs(inverse / self.rope_scale - 1) > 1e-3:
            raise ValueError("--rope-freq-scale is 1 / --rope-scale; give only one of them")
        scaling = self.rope_scaling if isinstance(self.rope_scaling, str) else None
        if (mix := self.yarn_ext_factor) is not None and mix >= 0 and scaling != "none":
            if mix not in (0, 1):
                raise ValueError("--yarn-ext-factor is 1 for YaRN or 0 for linear scaling; a mix is not supported")
            scaling = "yarn" if mix else "linear"
        family, _, length = (self.override_kv or "").partition(".context_length=int:")
        numbers = {
            "factor": self.rope_scale or inverse,
            "freq_base": self.rope_freq_base,
            "original_context_length": self.yarn_orig_ctx,
            "attention_scale": None if self.yarn_attn_factor == 1 else self.yarn_attn_factor,
            "beta_fast": self.yarn_beta_fast,
            "beta_slow": self.yarn_beta_slow,
            "context_length": int(length or 0),
        }
        names = {name: value for name, value in (("scaling", scaling), ("family", family)) if value}
        return names | {name: value for name, value in numbers.items() if value and value > 0}

    def _in_vllms_spelling(self) -> dict[str, Any]:
        given = dict(self.hf_overrides or {})
        if isinstance(given.get("text_config"), dict):  # A multimodal model nests its language model's keys.
            given |= given.pop("text_config")
        if isinstance(self.rope_scaling, dict):
            if given.keys() & {"rope_parameters", "rope_scaling"}:
                raise ValueError("give the RoPE scaling in --rope-scaling or in --hf-overrides, not both")
            given["rope_scaling"] = self.rope_scaling
        try:
            config = _Overrides.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = "only RoPE and context keys can be overridden" if problem["type"] == "extra_forbidden" else ""
            flag = (
                "--rope-scaling" if isinstance(self.rope_scaling, dict) and problem["loc"][0] == "rope_scaling" else ""
            )
            key, cause = ".".join(map(str, problem["loc"])), cause or problem["msg"].removeprefix("Value error, ")
            raise ValueError(f"{flag or '--hf-overrides'}: {key:.100}: {cause}") from None
        rope = config.rope_parameters or _RopeParameters()
        settings = {
            "scaling": _KINDS.get(rope.rope_type, "none") if rope.rope_type else None,
            "factor": rope.factor,
            "freq_base": rope.rope_theta or config.rope_theta,
            "original_context_length": rope.original_max_position_embeddings
            or (config.max_position_embeddings if rope.rope_type else None),
            "attention_factor": rope.attention_factor,
            "attention_scale": rope.attn_factor,
            "beta_fast": rope.beta_fast,
            "beta_slow": rope.beta_slow,
            "truncate": rope.truncate,
            "rotary_fraction": rope.partial_rotary_factor,
            "sections": rope.mrope_section or None,
        }
        if stated := {name: value for name, value in settings.items() if value is not None}:
            stated["replaces_scaling"] = True
        return stated | ({"context_length": length} if (length := config.max_position_embeddings) else {})

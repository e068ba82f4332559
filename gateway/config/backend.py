"""One entry of `backends`: where a model server is, what it costs and what is known of its speed."""

import ssl
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    InstanceOf,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from backends.address import Address, parse_address
from backends.catalog.hardware import find_hardware
from backends.catalog.priors import prior_for
from gateway.config.keys import BackendKey
from gateway.config.profiles import describe_source, resolve_profile
from gateway.config.section import Section, as_value_error
from gateway.config.values import (
    MAX_PRICE_USD,
    BackendName,
    Chips,
    Count,
    LocalPath,
    ModelName,
    Price,
    base_dir_of,
)
from policies.features import NO_FEATURES, Feature
from policies.money import nano_from_usd
from policies.profile import Profile
from policies.tariff import Tariff, TokenPrices

_PRICE_KEYS = ("usd_per_hour", "usd_per_chip_hour", "usd_per_million_tokens")


class TokenPricesConfig(Section):
    input: Price
    cached_input: Price | None = None  # the `input` price if absent
    output: Price

    def in_nano(self) -> TokenPrices:
        cached_input = self.input if self.cached_input is None else self.cached_input
        return TokenPrices(nano_from_usd(self.input), nano_from_usd(cached_input), nano_from_usd(self.output))


class BackendConfig(Section):
    name: BackendName
    url: str
    api_key: BackendKey | None = None
    hardware: str | None = None  # as the catalog spells it
    chips: Chips | None = None
    usd_per_hour: Price | None = None
    usd_per_chip_hour: Price | None = None
    usd_per_million_tokens: TokenPricesConfig | None = None
    profile: InstanceOf[Profile] | None = None  # a catalog name, a file or inline; resolved when read
    models: tuple[ModelName, ...] | None = None  # serve only these, whether or not the backend lists them
    context_tokens: Count | None = None  # overrides what the backend says
    transport: Literal["pool", "httpx"] | None = None  # default: httpx if billed per token, else pool
    ca_file: LocalPath | None = None

    _profile_origin: str = PrivateAttr("inline")

    @property
    def address(self) -> Address:
        return parse_address(self.url)

    @property
    def billed_per_token(self) -> bool:
        return self.usd_per_million_tokens is not None

    @property
    def uses_httpx(self) -> bool:
        return self.billed_per_token if self.transport is None else self.transport == "httpx"

    @property
    def rent_nano_per_hour(self) -> int:
        """For the whole replica. Zero for a backend billed per token."""
        if self.usd_per_chip_hour is not None and self.chips is not None:
            return nano_from_usd(self.usd_per_chip_hour) * self.chips
        return 0 if self.usd_per_hour is None else nano_from_usd(self.usd_per_hour)

    @property
    def starting_profile(self) -> Profile:
        return self.profile or prior_for(self.hardware, self.chips).profile

    @property
    def profile_source(self) -> str:
        """Where the starting profile came from, for people."""
        return self._profile_origin if self.profile else prior_for(self.hardware, self.chips).source

    @property
    def unsupported_features(self) -> frozenset[Feature]:
        return find_hardware(self.hardware).unsupported_features if self.hardware else NO_FEATURES

    def tariff(self, per_token_target_s: float) -> Tariff:
        """The price, with the starting profile: the config's, else the hardware's, else the generic one."""
        token_prices = self.usd_per_million_tokens.in_nano() if self.usd_per_million_tokens else None
        return Tariff(self.starting_profile, per_token_target_s, self.rent_nano_per_hour, token_prices)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        with as_value_error():
            parse_address(url)
        return url.strip()

    @field_validator("hardware")
    @classmethod
    def _find_hardware(cls, name: str | None) -> str | None:
        with as_value_error():
            return None if name is None else find_hardware(name).name

    @field_validator("profile", mode="before")
    @classmethod
    def _resolve_profile(cls, written: object, info: ValidationInfo) -> Profile:
        prior = prior_for(info.data.get("hardware"), info.data.get("chips"))
        with as_value_error():
            return resolve_profile(written, prior.profile, base_dir_of(info))

    @field_validator("models")
    @classmethod
    def _check_models(cls, models: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if models == ():
            raise ValueError("is empty; name a model, or remove it to serve all that the backend lists")
        return models

    @field_validator("ca_file")
    @classmethod
    def _check_ca_file(cls, path: Path | None) -> Path | None:
        try:
            if path is not None:
                ssl.create_default_context(cafile=path)
        except ssl.SSLError:
            raise ValueError("the file holds no certificate; it must be in PEM format") from None
        except OSError as error:
            raise ValueError(f"the file cannot be read ({error.strerror}); check the path") from None
        return path

    @model_validator(mode="wrap")
    @classmethod
    def _note_profile_origin(cls, data: object, handler: ModelWrapValidatorHandler[Self]) -> Self:
        backend = handler(data)
        if isinstance(data, dict):
            backend._profile_origin = describe_source(data.get("profile"))
        return backend

    @model_validator(mode="after")
    def _check_price(self) -> Self:
        given = [key for key in _PRICE_KEYS if getattr(self, key) is not None]
        if not given:
            raise ValueError(
                f"has no price; add one of {', '.join(_PRICE_KEYS)} (write `usd_per_hour: 0` if it is free)"
            )
        if len(given) > 1:
            raise ValueError(f"has several prices ({', '.join(given)}); keep one")
        if self.usd_per_chip_hour is not None and self.chips is None:
            raise ValueError(
                "`usd_per_chip_hour` needs `chips`; add it, or give the replica's `usd_per_hour`"
            )
        if self.rent_nano_per_hour > nano_from_usd(MAX_PRICE_USD):
            raise ValueError(f"costs over {MAX_PRICE_USD} dollars an hour; check `chips` and the price")
        return self

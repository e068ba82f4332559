"""`rules` and `aliases`, and the `when` that they share."""

from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, model_validator

from backends.catalog.names import did_you_mean
from gateway.config.section import Section
from gateway.config.values import BackendName, Count, ModelName, TenantName
from policies.classify import RequestClass
from policies.features import Feature
from policies.rules import Effect, RouteName

T = TypeVar("T")


def _listed(written: object) -> object:
    if written in ([], ()):
        raise ValueError("is empty; name something, or remove it")
    return written if isinstance(written, list | tuple) else [written]


def _one_of(kind: str, literal: Any) -> BeforeValidator:
    names: tuple[str, ...] = get_args(literal)

    def check(written: object) -> object:
        if written not in names:
            fix = did_you_mean(str(written), names) or f"use one of {', '.join(names)}"
            raise ValueError(f"there is no such {kind}; {fix}")
        return written

    return BeforeValidator(check)


OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_listed)]


class When(Section):
    features: OneOrMore[Annotated[Feature, _one_of("feature", Feature)]] = ()
    request_class: OneOrMore[Annotated[RequestClass, _one_of("class", RequestClass)]] = Field(
        (), alias="class"
    )
    tenant: OneOrMore[TenantName] = ()
    model: OneOrMore[ModelName] = ()
    route: OneOrMore[Annotated[RouteName, _one_of("route", RouteName)]] = ()
    min_input_tokens: Count | None = None
    max_input_tokens: Count | None = None

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max_input_tokens is not None and (self.min_input_tokens or 0) > self.max_input_tokens:
            raise ValueError("can never hold: `min_input_tokens` is above `max_input_tokens`")
        return self


class RuleConfig(Section):
    when: When
    avoid: OneOrMore[BackendName] = ()
    never: OneOrMore[BackendName] = ()
    only: OneOrMore[BackendName] = ()

    @property
    def effects(self) -> list[tuple[Effect, tuple[str, ...]]]:
        """Exactly one, once the rule is valid."""
        return [(effect, getattr(self, effect)) for effect in get_args(Effect) if getattr(self, effect)]

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if len(self.effects) != 1:
            raise ValueError("needs exactly one of `avoid`, `never` and `only`, naming backends")
        return self


class AliasEntry(Section):
    model: ModelName
    when: When | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, written: object) -> object:
        return {"model": written} if isinstance(written, str) else written

    @model_validator(mode="after")
    def _check_when(self) -> Self:
        if self.when is not None and self.when.request_class:
            raise ValueError("cannot use `class`, which depends on the model; use `min_input_tokens`")
        return self


Aliases = dict[str, tuple[AliasEntry, ...]]


def follow_aliases(aliases: Aliases) -> Aliases:
    """Each alias with the served models that it comes to. One that is a choice may list its own name."""
    renames = {name: entries[0].model for name, entries in aliases.items() if not _is_choice(entries)}
    ends = _ends_of_chains(renames)
    choices: Aliases = {}
    for name, entries in aliases.items():
        if name not in renames:
            choices[name] = tuple(
                entry.model_copy(update={"model": ends.get(entry.model, entry.model)}) for entry in entries
            )
            for entry in choices[name]:
                if entry.model != name and entry.model in aliases:
                    raise ValueError(f"{name} lists {entry.model}, a choice of models itself; list those")
    return {name: choices.get(ends.get(name, name)) or (AliasEntry(model=ends[name]),) for name in aliases}


def _is_choice(entries: tuple[AliasEntry, ...]) -> bool:
    return len(entries) > 1 or entries[0].when is not None


def _ends_of_chains(renames: dict[str, str]) -> dict[str, str]:
    ends: dict[str, str] = {}
    for alias in renames:
        chain: dict[str, None] = {}
        name = alias
        while name in renames and name not in ends:
            if name in chain:
                loop = " -> ".join([*chain, name])
                raise ValueError(f"{loop} is a loop; point each alias at a model that a backend serves")
            chain[name] = None
            name = renames[name]
        ends.update(dict.fromkeys(chain, ends.get(name, name)))
    return ends
